"""Scores an export on labelled rows, beside its baselines, and finds the columns that have drifted.

An export holds no training rows, so the baselines that learn are trained again on its search's.
"""

import math
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tuneyard.core.doubts import Doubts
from tuneyard.core.family import Metric, ModelFamily, Predictor, Scores
from tuneyard.core.flags import ReadFlags
from tuneyard.core.frames import as_table
from tuneyard.core.manifest import MANIFEST, ORIGIN, read_manifest
from tuneyard.core.registry import family_named
from tuneyard.core.s3 import Place, local_copy, place
from tuneyard.core.scratch import passing_folder
from tuneyard.core.usercode import PICKLED_METRICS, load_class, privately_imported
from tuneyard.data.cells import Spelling
from tuneyard.data.drift import drifted
from tuneyard.data.intervals import HeldOut, Scoring, judge
from tuneyard.data.names import fold
from tuneyard.data.reading import Table
from tuneyard.data.reference import Reference
from tuneyard.data.scoring import scores_of
from tuneyard.data.text import conll
from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.evaluator import Evaluator, Scored
from tuneyard.spec.frames import with_files
from tuneyard.spec.new import prepare_data
from tuneyard.spec.search_spec import SearchSpec, known_mode
from tuneyard.store.folder import SearchFolder

_MODEL = "model"


def evaluate(
    predictor: Predictor,
    named: Place,
    data: Place | pd.DataFrame,
    reading: ReadFlags,
    say: Callable[[str], None] = lambda text: None,
) -> dict[str, Any]:
    """What `evaluate --json` prints. `named` is where `predictor` was opened from."""
    export, doubts = predictor.folder, Doubts()
    manifest = read_manifest(export / MANIFEST, "Delete best/ and --resume.")
    family = family_named(manifest["kind"])
    if not (family and family.evaluator):
        raise InputError(f"{manifest['kind']} models cannot be evaluated. Score what they predict.")
    family.takes_words = predictor.takes_words  # Taggers share their kind with other text models.
    search, spec = _search_of(named, export) or (None, None)
    with passing_folder() as scratch:
        prepared, reference = None, Reference.load(export)
        if search and spec:
            prepared = _prepare_again(family, search, spec, Path(scratch), doubts)
        elif reference.profiles:
            doubts.notes.append(
                "This export is apart from its search, so the baselines that learn from rows are "
                "left out, as are any metrics of your own. To score those too, name the search."
            )
        if prepared and not reference.profiles:
            reference = Reference.load(prepared)
        if not reference.profiles:
            doubts.notes.append(
                "This export is from an earlier release, and knows nothing of its training rows. "
                "Without its search and that data, it has no baselines and drift is not checked."
            )
        rows: Evaluator = pkgutil.resolve_name(family.evaluator)(predictor, reference, doubts)
        table, flags = _read(rows, family, data, reading)
        rows.run(table, flags)
        doubts.notes[:0] = dict.fromkeys(table.notes)
        models = {_MODEL: rows.scored} | _trivial(rows)
        if prepared and spec:
            say("Training the baselines again on the search's rows.")
            models |= rows.baselines(prepared, manifest)
            doubts.notes += _repeats(*rows.hashes(prepared, spec.refits_on_test_rows))
    own = _own_metrics(search, spec, doubts) if search and spec else {}
    found = _judged(rows, models, own)
    ranked = manifest["metric"].removeprefix("val_")
    modes = {name: known_mode(f"val_{name}") for name in found["metrics"]}
    ranked = ranked if ranked in modes else ranked.partition("/")[0]  # That of a validation set.
    modes |= {ranked: spec.mode} if spec and ranked in modes else {}
    units = len(np.unique(rows.units))
    time = fold(reference.flags.get("split", "").removeprefix("time:"))  # It is meant to move on.
    profiles = [one for one in reference.profiles if fold(one.column) != time]
    drift = drifted(profiles, reference.units, rows.columns, units)
    return found | {
        "metric": ranked if modes.get(ranked) else "loss",
        "modes": modes,
        "test": (manifest.get("ensemble") or manifest)["test"],
        "drift": [one.model_dump() for one in drift] if reference.profiles else None,
        "warnings": doubts.summary(),
    }


def _search_of(named: Place, export: Path) -> tuple[SearchFolder, SearchSpec] | None:
    """The search that made this export, if it is still in its place."""
    places, identity = [named, *[named.parent] * (named.name == "best")], None
    if (link := export / ORIGIN).is_file():
        identity, _, where = link.read_text(encoding="utf-8").partition("\n")
        places = [place(where)]
    for search in map(SearchFolder, places):
        with suppress(TuneyardError):  # A bucket may be out of reach.
            if search.exists() and identity in (None, search.read_spec().id):
                return search, search.read_spec()
    return None


def _prepare_again(
    family: ModelFamily, search: SearchFolder, spec: SearchSpec, scratch: Path, doubts: Doubts
) -> Path | None:
    """A folder with the search's rows, split as they were. None if they are gone."""
    start = local_copy(search.start) if spec.restore else None
    try:
        located, _ = with_files(spec, {}, scratch, search.frames)
        prepared = prepare_data(family, located, scratch, start)
        if prepared and (prepared.fingerprint, prepared.rows) == (spec.fingerprint, spec.rows):
            return scratch / "data"
        problem = "It has changed since."
    except TuneyardError as error:
        problem = str(error).partition(" Did you mean")[0].partition(" Choose from")[0]
    doubts.notes.append(f"No baseline could be trained on the data of {search}. {problem}")
    return None


def _read(
    rows: Evaluator, family: ModelFamily, data: Place | pd.DataFrame, reading: ReadFlags
) -> tuple[Table, Any]:
    """Reads a file as `predict` would or, if its columns are not found so, as the search did."""
    stored, given = rows.reference.flags, reading.model_dump(exclude_none=True)
    layout = stored.keys() & {"sep", "encoding", "sheet", "columns", "ragged"}
    given["na_values"] = [*stored.get("na_values", ()), *given.get("na_values", ())] or None
    searched = family.data_flags.model_validate(
        stored | {"decimal": None, "date_order": None} | given
    )
    if isinstance(data, pd.DataFrame):
        Spelling.mark(frame := as_table(data), searched)
        return Table(frame, "the data"), searched
    inputs = set(map(fold, family.inputs(rows.predictor.folder)))
    plain = searched.model_copy(update=dict.fromkeys(layout - given.keys()))
    if plain != searched:
        with suppress(InputError):
            table = rows.read(local_copy(data), plain)
            # CoNLL has no header, and its columns would pass under their usual names.
            if table.unit != conll.UNIT and inputs & set(map(fold, table.frame)):
                return table, plain
    return rows.read(local_copy(data), searched), searched


def _trivial(rows: Evaluator) -> dict[str, Scored]:
    """The one baseline that an export carries."""
    if not (constant := rows.reference.constant):
        return {}
    target = rows.scored[0].model_copy(update=rows.reference.decision)
    return {"trivial": (target, np.tile(constant, (len(rows.answers), 1)))}


def _repeats(new: np.ndarray, known: np.ndarray) -> list[str]:
    """A warning if more rows are known than the known ones' repeats of each other would explain."""
    by_chance = len(new) * pd.Series(known).duplicated(keep=False).mean()
    if (count := int(np.isin(new, known).sum())) <= by_chance + 3 * by_chance**0.5:
        return []
    return [
        f"{count:,} of the {len(new):,} rows are among those that trained or chose the model, "
        "which flatters its scores."
    ]


def _own_metrics(search: SearchFolder, spec: SearchSpec, doubts: Doubts) -> dict[str, Metric]:
    if not spec.code.metrics:
        return {}
    code, file = local_copy(search.code), spec.code.file
    try:
        with privately_imported(code / Path(file).name) if file else nullcontext():
            return dict(load_class(spec.code.metrics, code / PICKLED_METRICS))
    except Exception as error:  # The user's code may raise anything.
        doubts.notes.append(f"Your own metrics cannot be loaded from {search}/code: {error!r}.")
        return {}


def _judged(
    rows: Evaluator, models: Mapping[str, Scored], own: Mapping[str, Metric]
) -> dict[str, Any]:
    """The models' scores, with the intervals that a search gives those on its test rows."""
    answers = rows.answers

    def scoring(target: Any, outputs: np.ndarray) -> Scoring:
        def scores(split: str, kept: np.ndarray) -> Scores:
            some = answers.take(kept)
            weights = some.array("weights") if rows.weighs else None
            return scores_of(target, some, outputs[kept], weights, own)

        return scores

    scorings = {name: scoring(*scored) for name, scored in models.items()}
    classes = answers.targets if rows.scored[0].one_class_per_row else None
    judged = judge(scorings, {"test": HeldOut(answers.array("units"), classes)})
    every = {name: one("test", np.ones(len(answers), bool)) for name, one in scorings.items()}
    scores = {
        name: {metric: x if math.isfinite(x) else None for metric, x in one.items()}
        for name, one in every.items()
    }
    return {
        "rows": len(rows.units),
        "metrics": scores.pop(_MODEL),
        "intervals": judged.intervals[_MODEL],
        "baselines": scores,
        "leads": {name: lead["test"] for name, lead in judged.leads.items()},
    }
