"""Predicts in a process of its own, which keeps the model loaded between questions.

So the app never holds a framework, and never runs the code in a search's folder itself.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.app.processes import child_environment, secrets_of
from tuneyard.core.declaring import checked
from tuneyard.core.doubts import Doubts
from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.core.process import calling
from tuneyard.core.s3 import place
from tuneyard.core.scratch import passing_folder
from tuneyard.data.cells import TEXT
from tuneyard.data.names import fold
from tuneyard.data.reading import read_chunks
from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.exported import open_export, predict_file

SHOWN_ROWS = 200
Export = tuple[str, float]
"""A search's folder, and when its winner was exported."""


@dataclass(frozen=True)
class Answer:
    frame: pd.DataFrame
    """For a typed row, its predictions. For a file, the first rows with theirs."""
    rows: int
    warnings: list[str]
    csv: bytes | None = None


class ModelProcess:
    """The process that predicts. It is restarted for another search or a newer export."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: Export | None = None
        self._process: subprocess.Popen[str] | None = None

    def typed(self, model: Export, row: dict[str, str]) -> Answer:
        reply = self._ask(model, {"row": row})
        return Answer(pd.DataFrame([reply["row"]]), 1, reply["warnings"])

    def uploaded(self, model: Export, name: str, content: bytes, how: dict[str, Any]) -> Answer:
        """`how` has the arguments of `_predict_file` that follow the files."""
        with passing_folder() as inputs, passing_folder() as outputs:
            # The name is kept for its ending and for messages.
            data = Path(inputs) / (Path(name).name.strip(".") or "upload")
            data.write_bytes(content)
            output = Path(outputs) / "predictions.csv"
            reply = self._ask(model, {"data": str(data), "output": str(output), **how})
            first = next(read_chunks(output, ReadFlags(sep=",", encoding="utf-8"))).frame
            shown = first.head(SHOWN_ROWS)
            return Answer(shown, reply["rows"], reply["warnings"], output.read_bytes())

    def _ask(self, model: Export, question: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            if model != self._held or not self._process or self._process.poll() is not None:
                self.close()
                self._held, pipe = model, subprocess.PIPE
                self._process = subprocess.Popen(
                    [*calling(__name__, "answer"), model[0]],
                    env=child_environment(secrets_of(model[0])),
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
            assert self._process.stdin and self._process.stdout
            print(json.dumps(question), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
        if not line:
            raise TuneyardError("The model's process died, perhaps for lack of memory. Try again.")
        if "error" in (reply := json.loads(line)):
            raise InputError(reply["error"])
        return reply

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def answer() -> None:
    """The model's process: a line of JSON for each line of JSON, until the app ends."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints is not a reply.
    predictor: Predictor | None = None
    for line in sys.stdin:
        try:
            predictor = predictor or open_export(place(sys.argv[1]))
            question = json.loads(line)
            reply = (_predict_row if "row" in question else _predict_file)(predictor, **question)
        except Exception as error:  # The model may be the user's code.
            reply = {"error": str(error) if isinstance(error, TuneyardError) else repr(error)}
        print(json.dumps(reply), file=replies, flush=True)


def _predict_row(predictor: Predictor, row: dict[str, str]) -> dict[str, Any]:
    doubts = Doubts()
    predicted = predictor.predict(pd.DataFrame([row], dtype=TEXT), doubts)
    # By record, since a row by itself has one type, and would make the class 5 a float.
    [record] = json.loads(predicted.to_json(orient="records", double_precision=15))
    return {"row": record, "warnings": doubts.summary()}


def _predict_file(
    predictor: Predictor,
    data: str,
    output: str,
    reading: dict[str, str],
    inputs: list[str],
    answers: list[str],
    **wanted: Any,
) -> dict[str, Any]:
    """Reads it by the first of these ways that finds the model's `inputs`.

    Unlike the search's file, it may have a header, lack the `answers`, or be of another format.
    """
    flags = checked(ReadFlags, reading)
    unlabelled = [name for name in flags.columns or () if fold(name) not in map(fold, answers)]
    ways = [flags.model_copy(update={"columns": one}) for one in (None, flags.columns, unlabelled)]
    for tried in (*ways, ReadFlags()) if reading else ():
        with suppress(InputError):
            if {*map(fold, inputs)} <= {*map(fold, next(read_chunks(Path(data), tried)).frame)}:
                flags = tried
                break
    rows, warnings = predict_file(predictor, Path(data), Path(output), flags, **wanted)
    return {"rows": rows, "warnings": warnings}
