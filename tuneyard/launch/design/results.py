"""What each row measured, read from its search folder, as a table."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tuneyard.data.writing import write_table
from tuneyard.errors import TuneyardError
from tuneyard.launch.design.plan import Run
from tuneyard.launch.design.table import HYPERPARAMETERS, REQUIRED, Design
from tuneyard.s3 import Place, upload_file
from tuneyard.scratch import passing_folder
from tuneyard.store.leaderboard import search_status

RESULTS_FILE = "results.csv"
_FRAME = re.compile(r'^  File ".*\n(?:    .*\n)*', re.MULTILINE)
_COUNTED = ("train_rows", "best_epoch")


@dataclass(frozen=True)
class Measures:
    """The columns that the results add, in order."""

    state: str
    train_rows: int | None = None
    metric: str | None = None
    val_score: float | None = None
    test_score: float | None = None
    best_epoch: int | None = None
    train_seconds: float | None = None
    total_seconds: float | None = None
    rows_per_second: float | None = None
    folder: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    run: Run
    measures: Measures
    settings: Mapping[str, float | None]
    """The hyperparameters that the table may leave out, as they were settled."""

    @property
    def is_final(self) -> bool:
        """A row that diverged would do so again."""
        return self.measures.state in ("finished", "diverged")

    def failed_with(self, error: Exception) -> "Outcome":
        """For a fault that the row's journal may not have heard of."""
        if self.is_final:
            return self
        said = self.measures.error if self.measures.state == "failed" else _gist(str(error))
        return replace(self, measures=replace(self.measures, state="failed", error=said))


def read_outcome(run: Run) -> Outcome:
    folder, settings = run.folder, {name: run.flags.get(name) for name in HYPERPARAMETERS}
    try:
        if not folder.exists():
            return Outcome(run, Measures("pending"), settings)
        running, state = folder.is_running(), folder.read_state()
    except TuneyardError as fault:
        damaged = Measures("failed", folder=str(folder.path), error=_gist(str(fault)))
        return Outcome(run, damaged, settings)
    spec, trial = state.spec, state.trials.get(0)
    status, rows = search_status(state, running), spec.rows["train_rows"]
    error = (trial and trial.error) or (state.ended and state.ended.error)
    measures = Measures(
        state="diverged" if trial and trial.ending == "diverged" else status,
        train_rows=rows,
        metric=spec.metric,
        folder=str(folder.path),
        error=_gist(error) if error else None,
    )
    if trial and state.export:
        test = state.export.test or {}
        measures = replace(
            measures,
            val_score=trial.best_score,
            test_score=test.get(spec.metric.removeprefix("val_")),
            best_epoch=trial.best_epoch,
            train_seconds=round(trial.seconds, 3),
            total_seconds=round(state.seconds, 3),
            rows_per_second=round(rows * trial.epoch / trial.seconds, 3),
        )
    return Outcome(run, measures, settings | {n: trial.config[n] for n in settings if trial})


def _gist(error: str) -> str:
    """A message's first paragraph, or what follows a traceback's last frame, on one line."""
    cause = _FRAME.split(error)[-1].strip().split("\n\n")[0]
    return textwrap.shorten(cause, 500, placeholder=" …")


def results_frame(design: Design, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """The table's columns in their order, and then what was settled and measured."""
    records: list[dict[str, Any]] = []
    for outcome in outcomes:
        row = outcome.run.row
        known = {name: getattr(row, name) for name in REQUIRED} | dict(outcome.settings)
        records.append(
            {"row": row.number}
            | {design.headings.get(name, name): value for name, value in known.items()}
            | {"global_batch_size": outcome.run.flags["batch_size"]}
            | asdict(outcome.measures)
        )
    ours = pd.DataFrame(records).astype(dict.fromkeys(_COUNTED, "Int64"))
    given = design.table.frame.reset_index(drop=True)
    columns = {"row": ours["row"]}
    for name in given.columns:
        if name in ours and name in design.headings.values():
            columns[name] = ours[name]
            continue
        free = name
        while free in ours or (free != name and free in given) or free in columns:
            free = f"given_{free}"
        columns[free] = given[name]
    return pd.DataFrame(columns | {name: ours[name] for name in ours if name not in columns})


def write_results(frame: pd.DataFrame, output: Place) -> None:
    if isinstance(output, Path):
        write_table([frame], output / RESULTS_FILE)
        return
    with passing_folder() as folder:
        write_table([frame], Path(folder) / RESULTS_FILE)
        upload_file(Path(folder) / RESULTS_FILE, output / RESULTS_FILE)
