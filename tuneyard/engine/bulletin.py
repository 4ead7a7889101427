"""How far each worker is between commits. Only the display and the timeout read this."""

import time

from pydantic import BaseModel

from tuneyard.engine import ray_compat
from tuneyard.store.records import Key

_NAMESPACE = "tuneyard"


class Bulletin(BaseModel):
    epoch: int = 0
    started_at: float = 0
    batch: int = 0
    batches: int = 0
    node: str = ""
    retired: bool = False
    """The worker declined the trial, so that a new process takes its place."""


class Board:
    """One search's bulletins, in the key-value store that every Ray process can reach."""

    def __init__(self, search_id: str) -> None:
        self._prefix = search_id
        self._posted_at = time.monotonic()

    def post(self, trial: Key, bulletin: Bulletin, urgent: bool = False) -> None:
        if urgent or time.monotonic() - self._posted_at >= 0.5:
            self._posted_at = time.monotonic()
            text = bulletin.model_dump_json()
            ray_compat.kv_put(f"{self._prefix}/{trial}", text, namespace=_NAMESPACE)

    def read(self, trial: Key) -> Bulletin | None:
        text = ray_compat.kv_get(f"{self._prefix}/{trial}", namespace=_NAMESPACE)
        return Bulletin.model_validate_json(text) if text else None

    def clear(self, trial: Key) -> None:
        ray_compat.kv_delete(f"{self._prefix}/{trial}", namespace=_NAMESPACE)
