"""Stages the data that a table names, and turns each row into a search of one trial."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tuneyard.core.flags import TextFlags
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import Place, S3Path
from tuneyard.data.reading.source import PACKED_ENDINGS
from tuneyard.data.text import pretrained, staged
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.staged import OF_TRAINING, TEST, Pool, staged_manifest, write_staged
from tuneyard.data.text.tokenise import Request, request_for, tokenizer_for, tokenizer_identity
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.design.options import HYPERPARAMETERS, Options
from tuneyard.launch.design.table import Design, Faults, Row
from tuneyard.models.devices import device_count
from tuneyard.search_spaces.text import SPACE
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.storage import STAGING

_ENDINGS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet", ".pq"),
    *(".feather", ".arrow", ".p", ".pkl", ".pickle", *PACKED_ENDINGS),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_Made = TypeVar("_Made")
Identity = dict[str, str]
"""Hashes of the rows and of the tokenizer. Staged data is reused when both match."""


@dataclass(frozen=True)
class Model:
    name: str
    """A name on the hub, or an absolute path."""
    request: Request
    tokenizer: str
    """Its `tokenizer_identity`."""
    identity: str
    """A hash of its config and weights."""


class SourceCache:
    """Reads each data set and model once. An error is raised again for each row that names it."""

    def __init__(self, design: Design, options: Options) -> None:
        self._design, self._options = design, options
        self._made: dict[tuple, Any] = {}

    def pool(self, row: Row) -> Pool:
        name = self._design.locate(row.dataset_name)
        on_hub = _HUB_NAME.fullmatch(name) and not name.lower().endswith(_ENDINGS)
        source: dict[str, Any] = {"dataset_name" if on_hub else "data": name}
        flags = TextFlags(**self._options.reading, **source)
        return self._once(("pool", name), lambda: staged.read_pool(flags, self._options.own.seed))

    def parts(self, row: Row) -> dict[str, Rows]:
        pool, size = self.pool(row), row.dataset_size
        return self._once(("parts", pool.identity, size), lambda: pool.draw(size))

    def model(self, row: Row) -> Model:
        name, columns = self._design.locate(row.automodel_name), self.pool(row).test.columns
        width = len(columns.inputs)
        return self._once(("model", name, width), lambda: self._read_model(name, width))

    def _read_model(self, name: str, columns: int) -> Model:
        given = {n: v for n, v in self._options.training.items() if n in TextFlags.model_fields}
        request = request_for(TextFlags(**given, model_name_or_path=name), tags=False)
        facts = tokenizer_for(request, columns)[1]
        digest = hashlib.sha256()
        for path in [request.model / "config.json", *pretrained.weight_files(request.model)]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return Model(name, request, tokenizer_identity(request, facts), digest.hexdigest())

    def _once(self, key: tuple, make: Callable[[], _Made]) -> _Made:
        if key not in self._made:
            try:
                self._made[key] = make()
            except InputError as error:
                self._made[key] = error
        if isinstance(self._made[key], InputError):
            raise self._made[key]
        return self._made[key]


def short_name(name: str) -> str:
    """A folder's name for a file, a hub name or an address: "imdb" for "stanfordnlp/imdb"."""
    path = Path(name.removeprefix("sample:"))
    while path.suffix.lower() in _ENDINGS:
        path = Path(path.stem)
    return re.sub(r"[^\w.-]+", "_", path.name).strip("._-")[:48] or "data"


@dataclass(frozen=True)
class StagedSet:
    """Rows that are tokenised and written in one step: those of one size, or the test rows."""

    folder: Place
    pool: Pool
    model: Model
    parts: Mapping[str, Rows]

    def is_staged(self) -> bool:
        return _identity_at(self.folder) == _staging_key(self.pool, self.model)

    def stage(self) -> None:
        """The manifest is written first, so that an interrupted upload is recognised as ours."""
        identity, named = _staging_key(self.pool, self.model), self.folder.parent
        if (claim := _identity_at(named)) is None:
            storage.make_folder(named)
            storage.write_file(named / MANIFEST, staged.manifest_text(identity))
        elif claim != identity:
            raise InputError(f"Another design has just staged other data in {named}. Try again.")
        storage.remove_unfinished(named)
        with storage.staging(self.folder) as folder:
            folder.mkdir()
            write_staged(folder, self.pool.examples, self.parts, self.model.request, identity)
            storage.publish(folder, self.folder)


class DatasetFolders:
    """Chooses the `<name>` of `datasets/<name>`. Nothing that is there is ever written over."""

    def __init__(self) -> None:
        self._listed: dict[Place, Sequence[Place]] = {}
        self._claims: dict[Place, Identity | None] = {}
        """The folders that are taken, and by what. None stands for files that are not ours."""
        self.notes: list[str] = []

    def choose(self, datasets: Place, dataset: str, pool: Pool, model: Model) -> Place:
        name, wanted = short_name(dataset), _staging_key(pool, model)
        if datasets not in self._listed:
            self._listed[datasets] = sorted(datasets.iterdir()) if datasets.is_dir() else []
        for folder in self._listed[datasets]:
            if folder.name.startswith(name) and folder not in self._claims and _has_files(folder):
                self._claims[folder] = _identity_at(folder)
        for folder, claim in self._claims.items():
            if claim == wanted and folder.parent == datasets and folder.name.startswith(name):
                return folder
        plain = datasets / name
        same_rows = (self._claims.get(plain) or {}).get("rows") == pool.identity
        names = [name, *([f"{name}-{short_name(model.name)}"] if same_rows else [])]
        names.append(f"{name}-{pool.identity[:6]}{model.tokenizer[:4]}")
        names += [f"{names[-1]}-{number}" for number in range(2, len(self._claims) + 2)]
        folder = next(datasets / free for free in names if datasets / free not in self._claims)
        if folder != plain:
            if same_rows:
                why = f"these rows for another tokenizer or length limit than that of {model.name}"
            else:
                why = "other rows (the data, its flags or --seed differ)"
            self.notes.append(f"datasets/{name} is for {why}. These go to datasets/{folder.name}.")
        self._claims[folder] = wanted
        return folder


def _has_files(folder: Place) -> bool:
    return folder.is_file() or any(not p.name.startswith(STAGING) for p in folder.iterdir())


def _staging_key(pool: Pool, model: Model) -> Identity:
    return {"rows": pool.identity, "tokenizer": model.tokenizer}


def _identity_at(folder: Place) -> Identity | None:
    manifest = staged_manifest(folder)
    return {key: manifest.get(key, "") for key in ("rows", "tokenizer")} if manifest else None


@dataclass(frozen=True)
class Run:
    row: Row
    folder: SearchFolder
    flags: dict[str, Any]
    """The flags of its `text` search, without `output` and the run flags."""
    test: StagedSet
    training: StagedSet


@dataclass(frozen=True)
class Plan:
    runs: list[Run]
    pools: list[Pool]
    staged_sets: list[StagedSet]
    """Each once, in the order in which rows need them."""
    warnings: list[str]


def plan_design(design: Design, options: Options, output: Place) -> Plan:
    """Reads and checks all that the rows name. It writes nothing outside the caches."""
    sources, datasets = SourceCache(design, options), DatasetFolders()
    _check_rows(design, options, sources)
    runs = []
    seen: Counter[str] = Counter()
    for row in design.rows:
        pool, model, parts = sources.pool(row), sources.model(row), sources.parts(row)
        bucket = row.bucket or options.bucket
        named = datasets.choose((bucket or output) / "datasets", row.dataset_name, pool, model)
        test = StagedSet(named / TEST, pool, model, {TEST: pool.test})
        training = StagedSet(named / str(sum(map(len, parts.values()))), pool, model, parts)
        settings = _settings(row, options)
        identity = _identity(settings, row, pool, model, options)
        # Equal rows are repeats, and each is run.
        seen[identity] += 1
        repeat = f"-{seen[identity]}" if seen[identity] > 1 else ""
        name = f"size{row.dataset_size}-nodes{row.num_nodes}-{identity[:10]}{repeat}"
        # A row with a bucket keeps its search there too, as its nodes may not see this disk.
        home = bucket / output.name if bucket and not isinstance(output, S3Path) else output
        flags = settings | {"data": str(training.folder), "model_name_or_path": model.name}
        # Scores inside an epoch would add to the time of the large sizes alone.
        flags |= {"schedule": "grid", "eval_every": 0} | options.training
        runs.append(Run(row, SearchFolder(home / "searches" / name), flags, test, training))
    pools = list({run.test.pool.identity: run.test.pool for run in runs}.values())
    sets = list({one.folder: one for run in runs for one in (run.test, run.training)}.values())
    return Plan(runs, pools, sets, [note for pool in pools for note in pool.notes] + datasets.notes)


def _check_rows(design: Design, options: Options, sources: SourceCache) -> None:
    """What is quick to check comes first, and what is downloaded last."""
    faults, headings = Faults(design.table), design.headings
    metric = options.training.get("metric")
    reached = set()
    if options.bucket:
        _check_bucket(options.bucket)
    for row in design.rows:
        if row.bucket and row.bucket not in reached:
            with faults.blaming(row.number, headings["s3_bucket"]):
                _check_bucket(row.bucket)
                reached.add(row.bucket)
        with faults.blaming(row.number, headings["dataset_name"]):
            names = [f"val_{name}" for name in sources.pool(row).examples.target.metrics]
            if metric and metric not in names:
                raise InputError(f'It has no metric "{metric}". {did_you_mean(metric, names)}')
            with faults.blaming(row.number, headings["dataset_size"]):
                sources.parts(row)
    faults.refuse()
    for row in design.rows:
        with faults.blaming(row.number, headings["automodel_name"]):
            sources.model(row)
    faults.refuse()


def _check_bucket(bucket: S3Path) -> None:
    bucket.check_bucket()
    (bucket / "datasets").listing()  # This fails if the server or the credentials do.


def _settings(row: Row, options: Options) -> dict[str, Any]:
    """Every hyperparameter is fixed, but for a missing `lr`, which the model's size decides."""
    usual = {name: value for name, value in SPACE.default_point.items() if name in HYPERPARAMETERS}
    devices = row.num_nodes * device_count(options.running.get("gpu") or 0)
    return (usual | options.hyperparameters | row.hyperparameters) | {
        "batch_size": row.per_device_train_batch_size * devices,
        "stop": row.epochs,
        "num_nodes": row.num_nodes,
        "distributed": row.num_nodes > 1,
        "seed": options.own.seed,
    }


def _identity(
    settings: dict[str, Any], row: Row, pool: Pool, model: Model, options: Options
) -> str:
    """A hash of what a row measures. Its place in the table, paths and remarks do not count."""
    facts = {
        "data": [pool.identity, row.dataset_size],
        "model": [model.identity, model.tokenizer],
        "settings": settings,
        "metric": options.training.get("metric") or pool.examples.target.ranked,
        "precision": options.training.get("precision", "auto"),
        "eval_batch_size": options.training.get("per_device_eval_batch_size"),
        # Times from different machines could not be compared.
        "cpu": float(options.running.get("cpu", 1)),
        "gpu": options.running.get("gpu"),
        "instance_type": options.job and options.job.instance_type,
    }
    # Only if given, so that the rows of a design without them keep their folders.
    facts |= {n: options.training[n] for n in OF_TRAINING if n in options.training}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
