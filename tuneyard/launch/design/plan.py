"""Turns each row into the flags and the folder of a search with one trial."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tuneyard.data.text.pool import Pool
from tuneyard.data.text.scores import RANKED, score_names
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.design.faults import Faults
from tuneyard.launch.design.materials import Materials, Model
from tuneyard.launch.design.options import Options
from tuneyard.launch.design.staging import Portion, Shelves
from tuneyard.launch.design.table import HYPERPARAMETERS, Design, Row
from tuneyard.models.devices import device_count
from tuneyard.s3 import Place, S3Path
from tuneyard.search_spaces.text import SPACE
from tuneyard.store.folder import SearchFolder

SEARCHES = "searches"


@dataclass(frozen=True)
class Run:
    row: Row
    folder: SearchFolder
    flags: dict[str, Any]
    """For the `text` space: all but where it runs and where it is kept."""
    test: Portion
    training: Portion


@dataclass(frozen=True)
class Plan:
    runs: list[Run]
    pools: list[Pool]
    warnings: list[str]

    @property
    def portions(self) -> list[Portion]:
        """Each once, in the order in which rows need them."""
        return list({p.folder: p for run in self.runs for p in (run.test, run.training)}.values())


def plan_design(design: Design, options: Options, output: Place) -> Plan:
    """Reads and checks all that the rows name. It writes nothing outside the caches."""
    materials, shelves = Materials(design, options), Shelves()
    _check_rows(design, options, materials)
    runs = []
    seen: Counter[str] = Counter()
    for row in design.rows:
        pool, model = materials.pool(row), materials.model(row)
        bucket = row.bucket or options.bucket
        test, training = shelves.portions(
            bucket or output, row.dataset_name, pool, model, materials.parts(row)
        )
        settings = _settings(row, options)
        identity = _identity(settings, row, pool, model, options)
        # Equal rows are repeats, and each is run.
        seen[identity] += 1
        repeat = f"-{seen[identity]}" if seen[identity] > 1 else ""
        name = f"size{row.dataset_size}-nodes{row.num_nodes}-{identity[:10]}{repeat}"
        # Nodes and jobs that read a bucket need not see this machine's disk.
        home = bucket / output.name if bucket and not isinstance(output, S3Path) else output
        flags = settings | {"data": str(training.folder), "model_name_or_path": model.name}
        flags |= {"schedule": "grid"} | options.training
        runs.append(Run(row, SearchFolder(home / SEARCHES / name), flags, test, training))
    pools = list({run.test.pool.identity: run.test.pool for run in runs}.values())
    return Plan(runs, pools, [note for pool in pools for note in pool.notes] + shelves.notes)


def _check_rows(design: Design, options: Options, materials: Materials) -> None:
    """What is quick to check comes first, and what is downloaded last."""
    faults, headings = Faults(design.table), design.headings
    reached = set()
    if options.bucket:
        _check_bucket(options.bucket)
    for row in design.rows:
        if row.bucket and row.bucket not in reached:
            with faults.blaming(row.number, headings["s3_bucket"]):
                _check_bucket(row.bucket)
                reached.add(row.bucket)
        with faults.blaming(row.number, headings["dataset_name"]):
            _check_metric(options.training.get("metric"), materials.pool(row))
            with faults.blaming(row.number, headings["dataset_size"]):
                materials.parts(row)
    faults.refuse()
    for row in design.rows:
        with faults.blaming(row.number, headings["automodel_name"]):
            materials.model(row)
    faults.refuse()


def _check_bucket(bucket: S3Path) -> None:
    bucket.check_bucket()
    (bucket / "datasets").listing()  # This fails if the server or the credentials do.


def _check_metric(metric: str | None, pool: Pool) -> None:
    examples = pool.examples
    names = [f"val_{name}" for name in score_names(examples.kind, len(examples.labels))]
    if metric and metric not in names:
        raise InputError(f'It has no metric "{metric}". {did_you_mean(metric, names)}')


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
        "metric": options.training.get("metric") or RANKED[pool.examples.kind],
        "precision": options.training.get("precision", "auto"),
        "eval_batch_size": options.training.get("per_device_eval_batch_size"),
        # Times from different machines could not be compared.
        "cpu": float(options.running.get("cpu", 1)),
        "gpu": options.running.get("gpu"),
        "instance_type": options.job and options.job.instance_type,
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
