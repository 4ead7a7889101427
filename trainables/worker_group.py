"""The ranks of a transformer trial: this process, and Ray actors in its placement group.

The actors serve one trial after another, and Ray ends them with this process. When one is lost,
this process exits too, and the engine continues the trial from its checkpoint on a new worker.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuneyard.core.family import Config, TrialContext, WorkerContext
from tuneyard.errors import TuneyardError, UnfitNode
from tuneyard.models.devices import device_count

if TYPE_CHECKING:
    from tuneyard.models.transformer.parallel import ParallelTrainer
    from tuneyard.models.transformer.ranks import Place

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def own_host(workplace: WorkerContext) -> str:
    return ray.util.get_node_ip_address() if workplace.nodes > 1 else "127.0.0.1"


def seated_trainer(workplace: WorkerContext, rank: int) -> "ParallelTrainer":
    from tuneyard.models.transformer.parallel import ParallelTrainer
    from tuneyard.models.transformer.ranks import Rank

    per_node = device_count(workplace.gpus)
    seat = Rank(rank, workplace.nodes * per_node, per_node, own_host(workplace))
    return ParallelTrainer(workplace, seat)


class RankWorker:
    """The methods that can fail return what went wrong, in words, or None."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def visible_gpus(self) -> str | None:
        return os.environ.get(VISIBLE_GPUS)

    def prepare(self, enter: Callable[[], WorkerContext], visible_gpus: str | None) -> str | None:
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


Result = TypeVar("Result")

_PLACING_SECONDS = 300
"""An actor that has not started by then has lost its node. Waiting on would hold this one."""

_GRACE_SECONDS = 30
"""For one rank to notice that another has stopped. gloo does so at once, NCCL perhaps never."""

_crew: "WorkerGroup | None" = None


def shared_group(context: TrialContext) -> "WorkerGroup":
    """This worker's crew. After a trial that failed in mid-epoch, it is a new one."""
    global _crew
    if _crew and (_crew.disbanded or _crew.trainer.workplace != context.workplace):
        _crew.close()
        _crew = None
    if _crew is None:
        assert context.enter is not None
        _crew = WorkerGroup(context.workplace, context.enter)
    return _crew


class WorkerGroup:
    def __init__(self, workplace: WorkerContext, enter: Callable[[], WorkerContext]) -> None:
        self.disbanded = False
        self._failure: str | None = None
        self._followers = _launch(workplace)
        try:
            self._assemble(workplace, enter)
        except BaseException:
            self.close()
            raise

    def _assemble(self, workplace: WorkerContext, enter: Callable[[], WorkerContext]) -> None:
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


def _launch(workplace: WorkerContext) -> list[Any]:
    per_node, group = device_count(workplace.gpus), ray.util.get_current_placement_group()
    actor, followers = ray.remote(RankWorker), []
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
