"""Predicts in a process of its own, which keeps the model loaded between questions.

So the app never holds a framework, and never runs the code in a search's folder itself.
"""

import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.app.processes import child_environment, secrets_of
from tuneyard.core.doubts import Doubts
from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.core.process import calling
from tuneyard.core.s3 import place
from tuneyard.core.scratch import passing_folder
from tuneyard.data.cells import TEXT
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

    def uploaded(self, model: Export, name: str, content: bytes, probabilities: bool) -> Answer:
        with passing_folder() as inputs, passing_folder() as outputs:
            # The name is kept for its ending and for messages.
            data = Path(inputs) / (Path(name).name.strip(".") or "upload")
            data.write_bytes(content)
            output = Path(outputs) / "predictions.csv"
            question = {"data": str(data), "output": str(output), "probabilities": probabilities}
            reply = self._ask(model, question)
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
            reply = _predict(predictor, json.loads(line))
        except Exception as error:  # The model may be the user's code.
            reply = {"error": str(error) if isinstance(error, TuneyardError) else repr(error)}
        print(json.dumps(reply), file=replies, flush=True)


def _predict(predictor: Predictor, question: dict[str, Any]) -> dict[str, Any]:
    if "row" in question:
        doubts = Doubts()
        predicted = predictor.predict(pd.DataFrame([question["row"]], dtype=TEXT), doubts)
        row = json.loads(predicted.iloc[0].to_json(double_precision=15))
        return {"row": row, "warnings": doubts.summary()}
    data, output = Path(question["data"]), Path(question["output"])
    rows, warnings = predict_file(predictor, data, output, ReadFlags(), question["probabilities"])
    return {"rows": rows, "warnings": warnings}
