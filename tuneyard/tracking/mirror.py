"""Copies a search's runs and its winner into MLflow. Doing it twice changes nothing.

It uses the undocumented `SqlAlchemyStore`, to choose a new database's artifact folder.
"""

import json
import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
import mlflow.pyfunc
import sqlalchemy
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature, infer_signature
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema
from packaging.requirements import Requirement

from tuneyard.core.evaluation import StoredScores
from tuneyard.core.extras import pinned
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.package import copy_package
from tuneyard.core.process import patched
from tuneyard.core.registry import family_named
from tuneyard.decisions.records import Confirmed, Key, key
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.spec.tracking import SQLITE, artifact_folder, sqlite_file
from tuneyard.store.folder import SearchFolder
from tuneyard.store.results import exported_scores, search_status, trial_status
from tuneyard.tracking.served import WARNINGS

_ALWAYS_NEEDED = (
    *("numpy", "pandas", "pyarrow", "scipy", "scikit-learn"),
    *("chardet", "cloudpickle", "filelock", "packaging", "pydantic"),
)
_LOST_ARTIFACTS = re.compile(r"/tmp\w{8}/mlruns/\d+$")
"""Where format 1 had an experiment keep its models: in a temporary folder, which is gone."""
_MODEL_TAGS = ("tuneyard.winner", "tuneyard.ensemble", "tuneyard.signature")
"""The model is logged again when one of them changes. Format 1's runs lack the last."""


def connect(uri: str, artifacts: Path | None = None) -> mlflow.MlflowClient:
    """Creates the database's tables if need be. `artifacts` defaults to `artifact_folder`."""
    if artifacts := artifacts or artifact_folder(uri):
        if not (file := sqlite_file(uri)):
            SqlAlchemyStore(uri, artifacts.as_uri())
        elif not file.exists():
            _create_sqlite(file, artifacts)
    mlflow.set_tracking_uri(uri)
    return mlflow.MlflowClient(uri)


def _create_sqlite(file: Path, artifacts: Path) -> None:
    """Built aside and moved in whole: a kill or a second search would leave it half migrated."""
    with tempfile.TemporaryDirectory(prefix=f"{file.name}.", dir=file.parent) as folder:
        staged = Path(folder) / "new.db"
        SqlAlchemyStore(f"{SQLITE}{staged}", artifacts.as_uri()).engine.dispose()
        try:
            file.hardlink_to(staged)
        except OSError:
            if not file.exists():
                staged.rename(file)  # This file system has no hard links.


def _experiment_id(client: mlflow.MlflowClient, artifacts: Path | None) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tuneyard"
    if client.get_experiment_by_name(name) is None:
        # Another search may be creating it too.
        with suppress(MlflowException):
            tags = {"mlflow.experimentKind": "custom_model_development"}
            client.create_experiment(name, artifacts and artifacts.as_uri(), tags)
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        raise MlflowException(f'The experiment "{name}" could not be created.')
    if artifacts and _LOST_ARTIFACTS.search(experiment.artifact_location):
        # MLflow has no call that sets where an experiment's next models go.
        update = "UPDATE experiments SET artifact_location = :place WHERE name = :name"
        with sqlalchemy.create_engine(client.tracking_uri).begin() as database:
            database.execute(sqlalchemy.text(update), {"place": artifacts.as_uri(), "name": name})
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id


def legal_name(name: str) -> str:
    """MLflow allows few signs in a name. Names that had to change get a suffix, to stay apart."""
    parts = [re.sub(r"[^\w .:-]|^\.+", "_", part) or "_" for part in name[:230].split("/")]
    legal = "/".join(parts)
    return legal if legal == name else f"{legal}_{zlib.crc32(name.encode()):08x}"


_BATCH = 800
"""Points in a request. With the params and tags that join them, MLflow takes 1,000 items."""
_RUN_STATUS = {
    "running": "RUNNING",
    "waiting": "RUNNING",
    "finished": "FINISHED",
    "pruned": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
    "pending": "KILLED",
    "stopped": "KILLED",
    "interrupted": "KILLED",
}


@dataclass
class _Run:
    """What MLflow already has."""

    id: str
    tags: dict[str, str]
    status: str = "RUNNING"
    evaluations: int = 0
    has_params: bool = False
    deleted: bool = False


class Mirror:
    """A run for the search, under it one for each trial, and under those their repeats.

    A later mirror finds these runs by their tags, and continues them.
    """

    def __init__(self, folder: SearchFolder, uri: str, artifacts: Path | None) -> None:
        self._folder = folder
        self._journal = folder.journal_reader()
        self._state = SearchState(folder.read_spec())
        self._client = connect(uri, artifacts)
        self._experiment = _experiment_id(self._client, artifacts)
        self._runs = dict(sorted(self._existing_runs(), key=lambda found: _attempt(found[1])))

    def _existing_runs(self) -> Iterator[tuple[Key | None, _Run]]:
        ours, page = f"tags.`tuneyard.search` = '{self._state.spec.id}'", None
        while page is None or page.token:
            token = page.token if page else None
            page = self._client.search_runs(
                [self._experiment], ours, ViewType.ALL, page_token=token
            )
            for run in page:
                known = _Run(
                    run.info.run_id,
                    dict(run.data.tags),
                    run.info.status,
                    round(run.data.metrics.get("epoch", 0) * self._state.spec.evaluations),
                    has_params=bool(run.data.params),
                    deleted=run.info.lifecycle_stage == "deleted",
                )
                trial, repeat = map(run.data.tags.get, ("tuneyard.trial", "tuneyard.repeat"))
                yield None if trial is None else key(int(trial), repeat and int(repeat)), known

    def update(self, running: bool) -> None:
        state = self._state
        for record in self._journal.read():
            state.apply(record)
        if not state.runs:
            return
        parent = self._run(None, self._folder.path.name, state.runs[0].at, {})
        if parent.deleted:
            return
        for trial in state.trials.values():
            self._update_trial(trial, parent, running)
        for repeat in state.repeats.values():
            if not (original := self._runs[repeat.number]).deleted:
                self._update_trial(repeat, original, running)
        if state.confirmed:
            self._update_confirmation(parent, state.confirmed)
        self._update_search(parent, search_status(state, running))

    def _update_trial(self, trial: Trial, parent: _Run, running: bool) -> None:
        status = trial_status(self._state, trial, running)
        tags = {"mlflow.parentRunId": parent.id, "tuneyard.trial": str(trial.number)}
        if trial.repeat:
            tags["tuneyard.repeat"] = str(trial.repeat)
        if trial.inherited:
            tags["tuneyard.parent"] = str(trial.parent)
            tags["tuneyard.inherited"] = str(trial.inherited)
        if trial.attempt:
            tags["tuneyard.attempt"] = str(trial.attempt)
        if (stale := self._runs.get(trial.key)) and _attempt(stale) < trial.attempt:
            if not stale.deleted:
                self._client.delete_run(stale.id)  # MLflow cannot take points back.
            del self._runs[trial.key]
        run = self._run(trial.key, trial.name, trial.started_at, tags)
        if run.deleted:
            return
        batch: list[Metric] = []
        spec = self._state.spec
        # The epochs that a copy inherited are in its ancestors' runs.
        for index in range(max(run.evaluations, trial.inherited), trial.epoch):
            # An epoch's points share a batch with its `epoch`, which marks how far MLflow is.
            points = _points(spec.shown_row(trial.history[index]), trial.times[index], index + 1)
            if batch and len(batch) + len(points) > _BATCH:
                self._client.log_batch(run.id, metrics=batch)
                batch = []
            batch += points
        tags = {"tuneyard.error": (trial.error or "")[-4000:]} if trial.error else {}
        if trial.replaced_by:
            tags["tuneyard.replaced_by"] = str(trial.replaced_by)
        if trial.ending and trial.best_epoch:
            tags["tuneyard.best_epoch"] = str(spec.true_epoch(trial.best_epoch))
            if run.tags.get("tuneyard.best_epoch") != tags["tuneyard.best_epoch"]:
                best = {f"best_{spec.metric}": trial.best_score}
                batch += _points(best, trial.times[-1], trial.best_epoch)
        self._log(run, tags | {"tuneyard.state": status}, batch, trial.config)
        run.evaluations = max(run.evaluations, trial.epoch)
        if status == "pending" and running:
            status = "waiting"
        self._set_status(run, status, max([trial.started_at, *trial.times[-1:]]))

    def _update_confirmation(self, run: _Run, confirmed: Confirmed) -> None:
        tags = {"tuneyard.confirmed_at": f"{confirmed.at:.3f}"}
        if tags.items() <= run.tags.items():
            return
        metric, step = f"confirmed_{self._state.spec.metric}", len(self._state.runs)
        estimates = [(self._runs[one.trial], metric, one) for one in confirmed.finalists]
        for owner, name, estimate in [*estimates, (run, "confirmed_gain", confirmed.gain)]:
            if estimate and not owner.deleted:
                low, high = estimate.interval or (None, None)
                values = {name: estimate.mean, f"{name}_low": low, f"{name}_high": high}
                self._client.log_batch(owner.id, _points(values, confirmed.at, step))
        tied = [one.trial for one in confirmed.finalists if one.tied]
        self._log(run, {"tuneyard.tied": json.dumps(tied)} | tags)

    def _update_search(self, run: _Run, status: str) -> None:
        state, spec = self._state, self._state.spec
        names = ["space", "schedule", "sampler", "metric", "mode", "seed"]
        names += [name for name in ("constraint", "warm_start", "eval_every") if spec.flag(name)]
        self._log(run, {}, params={name: spec.flag(name) for name in names} | spec.rows)
        tags = {"tuneyard.folder": str(self._folder.path)}
        if spec.further_objectives:
            tags["tuneyard.pareto"] = json.dumps([trial.number for trial in state.front()])
        if (export := state.export) and (winner := state.winner):
            tags["tuneyard.winner"] = f"{winner.name}, epoch {spec.true_epoch(export.epoch)}"
            tags["tuneyard.signature"] = "typed"
            if spec.ensemble > 1:
                blend = export.ensemble
                tags["tuneyard.ensemble"] = _text(blend and blend.model_dump(exclude={"test"}))
            if any(run.tags.get(name) != tags.get(name) for name in _MODEL_TAGS):
                scores = _flat(exported_scores(state))
                for baseline, splits in export.baselines.items():
                    known = ((name, x) for name, x in _flat(splits).items() if x is not None)
                    scores |= {f"{baseline}/{name}": x for name, x in known}
                self._client.log_batch(run.id, _points(scores, export.at, len(state.runs)))
                with self._folder.exported() as best:
                    if uri := _log_winner(self._client, run.id, best):
                        tags["tuneyard.model"] = uri
                run.status = ""  # Logging a model ends the run, whatever its true state.
        self._log(run, tags | {"tuneyard.state": status})
        self._set_status(run, status, state.last_at)
        if spec.register_as and status == "finished" and (uri := run.tags.get("tuneyard.model")):
            versions = self._client.search_model_versions(f"name = '{spec.register_as}'")
            if all(version.source != uri for version in versions):
                mlflow.register_model(uri, spec.register_as)

    def _run(self, trial: Key | None, name: str, at: float, tags: dict[str, str]) -> _Run:
        if trial not in self._runs:
            tags = tags | {"tuneyard.search": self._state.spec.id}
            created = self._client.create_run(self._experiment, int(at * 1000), tags, name)
            self._runs[trial] = _Run(created.info.run_id, tags)
        return self._runs[trial]

    def _log(
        self,
        run: _Run,
        tags: dict[str, str],
        points: Sequence[Metric] = (),
        params: Mapping[str, Any] = {},
    ) -> None:
        """What of these the run lacks, in one request: each takes milliseconds."""
        given = {} if run.has_params else params
        new_params = [Param(legal_name(name), _text(value)) for name, value in given.items()]
        new_tags = [RunTag(*tag) for tag in tags.items() if tag not in run.tags.items()]
        if points or new_params or new_tags:
            self._client.log_batch(run.id, points, new_params, new_tags)
        run.tags, run.has_params = run.tags | tags, run.has_params or bool(params)

    def _set_status(self, run: _Run, status: str, at: float) -> None:
        if run.status != (wanted := _RUN_STATUS[status]):
            if wanted == "RUNNING":
                self._client.update_run(run.id, wanted)
            else:
                self._client.set_terminated(run.id, wanted, int(at * 1000))
            run.status = wanted


def _log_winner(client: mlflow.MlflowClient, run_id: str, best: Path) -> str | None:
    """Returns the model's URI. A plain Trainable cannot predict, so only its files are logged."""
    manifest = json.loads((best / MANIFEST).read_bytes())
    if (family := family_named(manifest["kind"])) is None:
        client.log_artifacts(run_id, str(best), "best")
        return None
    needed = _ALWAYS_NEEDED + family.export_libraries(best)
    if "space_file" in manifest:
        needed += ("ray[tune]",)  # The user's space file is imported whole.
    example = family.example(best)
    # A type would have MLflow refuse whole numbers among decimals, and "?" for a gap.
    inputs, outputs = Schema([ColSpec(AnyType(), name) for name in manifest["inputs"]]), None
    if example:
        doubts = ColSpec(Array(DataType.string), WARNINGS, required=False)
        outputs = Schema([*infer_signature(example[1]).inputs, doubts])
    # To try the example, MLflow would spend seconds on loading the model and its framework.
    untried = patched(Model, "get_serving_input", lambda model, path: None)
    with tempfile.TemporaryDirectory() as folder, mlflow.start_run(run_id), untried:
        # Tuneyard is on no package index, so the model carries the code that it imports.
        code = copy_package(Path(folder) / "tuneyard", samples=False)
        return mlflow.pyfunc.log_model(
            name="model",
            loader_module="tuneyard.tracking.served",
            data_path=str(best),
            code_paths=[str(code)],
            signature=ModelSignature(inputs, outputs),
            input_example=example[0] if example else None,
            pip_requirements=[pinned(Requirement(name)) for name in needed],
        ).model_uri


def _attempt(run: _Run) -> int:
    return int(run.tags.get("tuneyard.attempt", 0))


def _flat(splits: Mapping[str, StoredScores]) -> dict[str, float | None]:
    """The validation scores, whose names say so, and the test scores as `test_<name>`."""
    tested = {f"test_{name}": score for name, score in splits.get("test", {}).items()}
    return {**splits.get("val", {}), **tested}


def _points(values: Mapping[str, float | None], at: float, step: int) -> list[Metric]:
    return [
        Metric(legal_name(name), math.nan if value is None else value, int(at * 1000), step)
        for name, value in values.items()
    ]


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:6000]
