"""The data sets and models that a table names, each read and checked once."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tuneyard.data.reading.source import PACKED_ENDINGS
from tuneyard.data.text import pretrained
from tuneyard.data.text.pool import Pool, read_pool
from tuneyard.data.text.sources import Rows
from tuneyard.data.text.tokenise import Request, request_for, tokenizer_for, tokenizer_identity
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags
from tuneyard.launch.design.options import Options
from tuneyard.launch.design.table import Design, Row

_ENDINGS = (
    *(".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet", ".pq"),
    *(".feather", ".arrow", ".p", ".pkl", ".pickle", *PACKED_ENDINGS),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_Made = TypeVar("_Made")


@dataclass(frozen=True)
class Model:
    name: str
    """A name on the hub, or an absolute path."""
    request: Request
    tokenizer: str
    """Its `tokenizer_identity`."""
    identity: str
    """A hash of its config and weights."""


class Materials:
    """Each method raises the same error again for each row that asks."""

    def __init__(self, design: Design, options: Options) -> None:
        self._design, self._options = design, options
        self._made: dict[tuple, Any] = {}

    def pool(self, row: Row) -> Pool:
        name = self._design.locate(row.dataset_name)
        on_hub = _HUB_NAME.fullmatch(name) and not name.lower().endswith(_ENDINGS)
        source: dict[str, Any] = {"dataset_name" if on_hub else "data": name}
        flags = TextFlags(**self._options.reading, **source)
        return self._once(("pool", name), lambda: read_pool(flags, self._options.own.seed))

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
