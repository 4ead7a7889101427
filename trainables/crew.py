"""The ranks of a transformer trial: this process, and Ray actors in its placement group.

The actors serve one trial after another, and Ray ends them with this process. When one is lost,
this process exits too, and the engine continues the trial from its checkpoint on a new worker.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuneyard.errors import TuneyardError, UnfitNode
from tuneyard.hooks import Config, TrialContext, Workplace
from tuneyard.models.devices import device_count
from tuneyard.trainables.follower import VISIBLE_GPUS, Follower, own_host, seated_trainer

Result = TypeVar("Result")

_PLACING_SECONDS = 300
"""An actor that has not started by then has lost its node. Waiting on would hold this one."""

_GRACE_SECONDS = 30
"""For one rank to notice that another has stopped. gloo does so at once, NCCL perhaps never."""

_crew: "Crew | None" = None


def shared_crew(context: TrialContext) -> "Crew":
    """This worker's crew. After a trial that failed in mid-epoch, it is a new one."""
    global _crew
    if _crew and (_crew.disbanded or _crew.trainer.workplace != context.workplace):
        _crew.close()
        _crew = None
    if _crew is None:
        assert context.enter is not None
        _crew = Crew(context.workplace, context.enter)
    return _crew


class Crew:
    def __init__(self, workplace: Workplace, enter: Callable[[], Workplace]) -> None:
        self.disbanded = False
        self._failure: str | None = None
        self._followers = _launch(workplace)
        try:
            self._assemble(workplace, enter)
        except BaseException:
            self.close()
            raise

    def _assemble(self, workplace: Workplace, enter: Callable[[], Workplace]) -> None:
        # Each rank sees the GPUs of its node's first rank, which holds them all.
        visible = [os.environ.get(VISIBLE_GPUS)]
        visible += _results([f.visible_gpus.remote() for f in self._followers], _PLACING_SECONDS)
        per_node = device_count(workplace.gpus)
        preparing = [
            follower.prepare.remote(enter, visible[rank - rank % per_node])
            for rank, follower in enumerate(self._followers, 1)
        ]
        self.trainer = seated_trainer(workplace, 0)
        _raise_first(_results(preparing), UnfitNode)

        from tuneyard.models.transformer.ranks import open_meeting

        # The data lies in the search's scratch folder, which is removed when the search ends.
        meeting, place = open_meeting(own_host(workplace), workplace.data.parent)
        _raise_first(_results([follower.reach.remote(place) for follower in self._followers]))
        self._together(
            [f.join.remote() for f in self._followers], lambda: self.trainer.join(meeting)
        )

    def start(self, config: Config, seed: int, epochs: int) -> None:
        """The others load the model now, or the wait would count as the first epoch's time."""
        _raise_first(_results([f.start.remote(config, seed, epochs) for f in self._followers]))

    def lead(self, epoch: Callable[[], Result]) -> Result:
        """Runs the leader's epoch while the others follow."""
        return self._together([follower.follow.remote() for follower in self._followers], epoch)

    def _together(self, calls: list[Any], work: Callable[[], Result]) -> Result:
        from tuneyard.models.transformer.ranks import is_broken_link

        returned = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(calls, returned), daemon=True)
        watcher.start()
        try:
            result = work()
        except BaseException as error:
            returned.set()
            if not is_broken_link(error):
                self._disband()
                raise
            watcher.join(_GRACE_SECONDS)
            if self._failure is None:
                _give_up(f"The ranks lost touch: {error}")
            raise TuneyardError(self._failure) from None
        returned.set()
        watcher.join()
        _raise_first([self._failure])
        return result

    def _watch(self, calls: list[Any], returned: threading.Event) -> None:
        """Sees to it that the leader never waits for a rank that will not come."""
        while calls:
            (done,), calls = ray.wait(calls)
            try:
                self._failure = ray.get(done)
            except ray.exceptions.RayError as error:
                if self.disbanded:
                    return
                _give_up(f"A rank was lost: {error}")
            if self._failure:
                self._disband()  # The closed connections wake the leader.
                if not returned.wait(_GRACE_SECONDS):
                    _give_up(self._failure)
                return

    def _disband(self) -> None:
        self.disbanded = True
        for follower in self._followers:
            ray.kill(follower)

    def close(self) -> None:
        from tuneyard.models.transformer.ranks import leave

        self._disband()
        with _or_give_up("The ranks of an earlier trial would not part."):
            leave()


def _launch(workplace: Workplace) -> list[Any]:
    per_node, group = device_count(workplace.gpus), ray.util.get_current_placement_group()
    actor, followers = ray.remote(Follower), []
    for rank in range(1, workplace.nodes * per_node):
        node, index = divmod(rank, per_node)
        # A node's first rank holds its whole bundle, as this process holds the first.
        bundle = {} if index else group.bundle_specs[node]
        placed = actor.options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
        )
        followers.append(placed.remote(rank))
    return followers


def _results(calls: list[Any], timeout: float | None = None) -> list[Any]:
    try:
        return ray.get(calls, timeout=timeout)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        _give_up(f"A rank was lost: {error}")


def _raise_first(failures: list[str | None], kind: type[Exception] = TuneyardError) -> None:
    for failure in filter(None, failures):
        raise kind(failure)


@contextmanager
def _or_give_up(reason: str) -> Iterator[None]:
    timer = threading.Timer(_GRACE_SECONDS, _give_up, [reason])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
