"""Opens an exported model of any kind, and predicts with it."""

import json
import os
import pkgutil
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.doubts import Doubts
from tuneyard.core.extras import naming_extras, require
from tuneyard.core.family import Predictor
from tuneyard.core.flags import ReadFlags
from tuneyard.core.frames import as_table
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.process import private_randomness
from tuneyard.core.registry import family_named
from tuneyard.core.s3 import Place, local_copy, place, upload_file
from tuneyard.core.scratch import lasting_scratch, passing_folder
from tuneyard.core.usercode import PICKLED_MODEL, load_class, privately_imported
from tuneyard.data.reference import Reference
from tuneyard.data.writing import write_table
from tuneyard.errors import InputError

_LOADING = threading.RLock()
"""Loading changes the process for a while, and only one thread at a time can undo that."""


def find_export(path: Place) -> Path:
    """`path` is a search folder or its `best/`. From S3, `best/` alone is downloaded."""
    folder = path / "best" if (path / "spec.json").exists() else path
    if not (folder / MANIFEST).is_file() or (folder / "best").is_dir():
        if (path / "spec.json").exists():
            raise InputError(f"{path} has no exported winner yet. Finish it with --resume.")
        problem = "holds no exported model" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Name a search folder or its best/.")
    return local_copy(folder)


def open_export(path: Place) -> Predictor:
    """Loads a model, and leaves variables, generators and module names as they were."""
    folder = find_export(path)
    manifest = read_manifest(folder / MANIFEST, "Delete best/ and --resume.")
    if (family := family_named(manifest["kind"])) is None:
        raise InputError(
            f"{path} trained a plain Trainable, a function or a script, which Tuneyard cannot "
            "predict with. Its best/ holds the winner's checkpoint, as your code wrote it."
        )
    if family.extra:
        require(family.extra, "This model", only=family.export_libraries(folder))
    with _LOADING, private_randomness(), family.loading(folder), ExitStack() as own_code:
        predictor, model = family.predictor_class(folder), None
        if manifest["model"]:
            try:
                with naming_extras("This model"):
                    if "space_file" in manifest:
                        file = folder / "code" / manifest["space_file"]
                        own_code.enter_context(privately_imported(file))
                    model = load_class(manifest["model"], folder / "code" / PICKLED_MODEL)
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"The model's code in {folder}/code cannot be imported: {error!r}. Install or "
                    "copy there what it needs."
                ) from error
        with naming_extras("This model"):
            return predictor(folder, model)


class ExportedModel:
    """What `tuneyard.load` returns. A pickle or a copy of it holds the export's files."""

    def __init__(self, predictor: Predictor, place: Place | None = None) -> None:
        """`place` is where it was loaded from, if that is not the predictor's folder."""
        self._predictor, self._place = predictor, place or predictor.folder
        self._manifest = (predictor.folder / MANIFEST).read_bytes()

    def __getstate__(self) -> dict[str, bytes]:
        folder = self._predictor.folder
        if not (folder / MANIFEST).is_file() or (folder / MANIFEST).read_bytes() != self._manifest:
            raise InputError(f"{folder} has changed since the model was loaded. Load it again.")
        found = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
        code = {name for name in found if name.startswith("code/") and "__pycache__" not in name}
        own = json.loads(self._manifest).get("files", found)  # Formats 1 and 2 listed none.
        return {name: (folder / name).read_bytes() for name in found & {MANIFEST, *own, *code}}

    def __setstate__(self, files: dict[str, bytes]) -> None:
        folder = Path(tempfile.mkdtemp(dir=lasting_scratch()))
        weakref.finalize(self, _remove_own, folder, os.getpid())
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        self._predictor, self._manifest = open_export(folder), files[MANIFEST]
        self._place = folder

    def predict(
        self,
        frame: pd.DataFrame | np.ndarray,
        probabilities: bool = False,
        interval: float | None = None,
    ) -> pd.DataFrame:
        """The rows, in order, with `prediction` and, for classes, `confidence` added.

        For numbers, `interval=0.9` adds `prediction_low` and `prediction_high`, between which
        90% of the true values lie. A model that was trained on an array takes one too.
        """
        if isinstance(frame, np.ndarray) and self._predictor.array:
            frame = pd.DataFrame({self._predictor.array: list(frame)})
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"predict takes a pandas DataFrame, not a {type(frame).__name__}.")
        doubts, rows, bounded = Doubts(), as_table(frame), _bounder(self._predictor, interval)
        predictions = bounded(rows, self._predictor.predict(rows, doubts, probabilities))
        for oddity in doubts.summary():
            warnings.warn(oddity, stacklevel=2)
        return _with_predictions(self._predictor, frame, predictions.set_axis(frame.index))

    def evaluate(self, frame: pd.DataFrame) -> dict[str, Any]:
        """Scores labelled rows, and returns what the command `evaluate` prints with `--json`."""
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"evaluate takes a pandas DataFrame, not a {type(frame).__name__}.")
        # It reads the search's folder, which a model needs for nothing else.
        evaluate = pkgutil.resolve_name("tuneyard.evaluation:evaluate")
        return evaluate(self._predictor, self._place, frame, ReadFlags())


def _remove_own(folder: Path, owner: int) -> None:
    """A server's forked workers share a model's files, and must leave them as they exit."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def load(folder: str | os.PathLike[str]) -> ExportedModel:
    """The winner of a search, given its folder or its `best/`. Needs no Ray."""
    return ExportedModel(open_export(place(folder)), place(folder))


def predict_file(
    predictor: Predictor,
    data: Place,
    output: Place,
    flags: ReadFlags,
    probabilities: bool = False,
    interval: float | None = None,
) -> tuple[int, list[str]]:
    """Streams a file through the model. Returns the number of rows, and what was odd about them."""
    doubts, bounded = Doubts(), _bounder(predictor, interval)

    def chunks() -> Iterator[pd.DataFrame]:
        for rows, predictions in predictor.predict_chunks(
            local_copy(data), flags, doubts, probabilities
        ):
            yield _with_predictions(predictor, rows, bounded(rows, predictions))

    if isinstance(output, Path):
        return write_table(chunks(), output), doubts.summary()
    output.check_bucket()
    with passing_folder() as folder:
        rows = write_table(chunks(), Path(folder) / output.name)
        upload_file(Path(folder) / output.name, output)
    return rows, doubts.summary()


def _bounder(
    predictor: Predictor, level: float | None
) -> Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]:
    """What adds intervals to some rows' predictions. It refuses a level before any is made."""
    if level is None:
        return lambda rows, predictions: predictions
    if not predictor.predicts_numbers:
        raise InputError("Only a model of numbers gives intervals. Ask for none.", "interval")
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"An interval's level is between 0 and 1, such as 0.9. It is {level!r}.")
    if not (targets := Reference.load(predictor.folder).conformal):
        raise InputError(
            "This export is from an earlier release, and kept no errors to make intervals from. "
            "For a new one, move its search's best/ elsewhere and --resume, or use export."
        )
    targets[0].rank(level)

    def bounded(rows: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
        inputs, columns = predictor.profiled(rows), {}
        for (name, predicted), conformal in zip(predictions.items(), targets, strict=True):
            low, high = conformal.bounds(inputs, predicted.to_numpy(float), level)
            columns |= {name: predicted, f"{name}_low": low, f"{name}_high": high}
        return pd.DataFrame(columns)

    return bounded


def _with_predictions(
    predictor: Predictor, frame: pd.DataFrame, predictions: pd.DataFrame
) -> pd.DataFrame:
    frame = frame.drop(columns=predictor.array or [], errors="ignore")
    # An input column that has an output's name is kept, as `input_prediction`, say.
    renamed = {}
    for name in frame.columns.intersection(predictions.columns):
        renamed[name] = f"input_{name}"
        while renamed[name] in frame.columns:
            renamed[name] = f"input_{renamed[name]}"
    return pd.concat([frame.rename(columns=renamed), predictions], axis=1)
