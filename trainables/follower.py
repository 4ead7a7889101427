"""A rank other than the first, as a Ray actor. Nothing here imports torch before it must."""

import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import ray

from tuneyard.errors import TuneyardError
from tuneyard.hooks import Config, Workplace
from tuneyard.models.devices import device_count

if TYPE_CHECKING:
    from tuneyard.models.transformer.parallel import ParallelTrainer
    from tuneyard.models.transformer.ranks import Place

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def own_host(workplace: Workplace) -> str:
    return ray.util.get_node_ip_address() if workplace.nodes > 1 else "127.0.0.1"


def seated_trainer(workplace: Workplace, rank: int) -> "ParallelTrainer":
    from tuneyard.models.transformer.parallel import ParallelTrainer
    from tuneyard.models.transformer.ranks import Seat

    per_node = device_count(workplace.gpus)
    seat = Seat(rank, workplace.nodes * per_node, per_node, own_host(workplace))
    return ParallelTrainer(workplace, seat)


class Follower:
    """The methods that can fail return what went wrong, in words, or None."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def visible_gpus(self) -> str | None:
        return os.environ.get(VISIBLE_GPUS)

    def prepare(self, enter: Callable[[], Workplace], visible_gpus: str | None) -> str | None:
        if visible_gpus is not None:
            os.environ[VISIBLE_GPUS] = visible_gpus
        try:
            self._trainer = seated_trainer(enter(), self._rank)
        except (Exception, SystemExit) as error:
            return self._describe(error)
        return None

    def reach(self, place: "Place") -> str | None:
        from tuneyard.models.transformer.ranks import reach_meeting

        try:
            self._meeting = reach_meeting(place)
        except RuntimeError as error:
            return (
                f"The node {ray.util.get_node_ip_address()} cannot reach rank 0 at {place} "
                f"({error}). "
                "With --distributed, the nodes must accept each other's connections on any port."
            )
        return None

    def join(self) -> str | None:
        return self._attempt(lambda: self._trainer.join(self._meeting))

    def start(self, config: Config, seed: int, epochs: int) -> str | None:
        return self._attempt(lambda: self._trainer.start(config, seed, epochs))

    def follow(self) -> str | None:
        return self._attempt(self._trainer.follow)

    def _attempt(self, work: Callable[[], None]) -> str | None:
        from tuneyard.models.transformer.ranks import is_broken_link

        try:
            work()
        except (Exception, SystemExit) as error:
            if is_broken_link(error):
                traceback.print_exc()
                os._exit(1)  # The trial is not at fault, so the leader must see a lost rank.
            return self._describe(error)
        return None

    def _describe(self, error: BaseException) -> str:
        detail = str(error) if isinstance(error, TuneyardError) else traceback.format_exc()
        where = ray.util.get_node_ip_address()
        return f"Rank {self._rank}, on {where}, failed.\n{detail.rstrip()}"
