"""Gives each data set and tokenizer a folder under `datasets/`, and fills it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuneyard.data.text.pool import Pool
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.staged import TEST, manifest_text, staged_manifest, write_staged
from tuneyard.errors import InputError
from tuneyard.hooks import MANIFEST
from tuneyard.launch.design.materials import Model, short_name
from tuneyard.s3 import Place
from tuneyard.store import durable, storage

Identity = dict[str, str]


@dataclass(frozen=True)
class Portion:
    """What is tokenised and staged in one step: a size, or the test rows."""

    folder: Place
    pool: Pool
    model: Model
    parts: Mapping[str, Rows]

    def is_staged(self) -> bool:
        return _identity_at(self.folder) == _identity(self.pool, self.model)

    def stage(self) -> None:
        """The name is claimed first, so that a torn upload is known to be ours."""
        identity, named = _identity(self.pool, self.model), self.folder.parent
        if (claim := _identity_at(named)) is None:
            storage.make_folder(named)
            storage.write_file(named / MANIFEST, manifest_text(identity))
        elif claim != identity:
            raise InputError(f"Another design has just staged other data in {named}. Try again.")
        for leftover in named.glob(f"{durable.STAGING}*") if isinstance(named, Path) else ():
            durable.remove(leftover)
        with storage.new_folder(self.folder) as folder:
            write_staged(folder, self.pool.examples, self.parts, self.model.request, identity)


class Shelves:
    """Chooses the `<name>` of `datasets/<name>`. Nothing that is there is ever written over."""

    def __init__(self) -> None:
        self._listed: dict[Place, Sequence[Place]] = {}
        self._claims: dict[Place, Identity | None] = {}
        """The folders that are taken, and by what. None stands for files that are not ours."""
        self.notes: list[str] = []

    def portions(
        self, root: Place, dataset: str, pool: Pool, model: Model, parts: Mapping[str, Rows]
    ) -> tuple[Portion, Portion]:
        """Those that a row needs: the test rows, and its size."""
        named = self._folder(root / "datasets", dataset, pool, model)
        size = sum(map(len, parts.values()))
        return (
            Portion(named / TEST, pool, model, {TEST: pool.test}),
            Portion(named / str(size), pool, model, parts),
        )

    def _folder(self, datasets: Place, dataset: str, pool: Pool, model: Model) -> Place:
        name, wanted = short_name(dataset), _identity(pool, model)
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
            why = (
                f"these rows for another tokenizer or length limit than that of {model.name}"
                if same_rows
                else "other rows (the data, its flags or --seed differ)"
            )
            self.notes.append(f"datasets/{name} is for {why}. These go to datasets/{folder.name}.")
        self._claims[folder] = wanted
        return folder


def _has_files(folder: Place) -> bool:
    return folder.is_file() or any(not p.name.startswith(durable.STAGING) for p in folder.iterdir())


def _identity(pool: Pool, model: Model) -> Identity:
    return {"rows": pool.identity, "tokenizer": model.tokenizer}


def _identity_at(folder: Place) -> Identity | None:
    manifest = staged_manifest(folder)
    return {key: manifest.get(key, "") for key in ("rows", "tokenizer")} if manifest else None
