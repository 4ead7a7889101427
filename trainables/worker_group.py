"""The ranks of a transformer trial: this process, and Ray actors in its placement group.

The actors serve one trial after another, and Ray ends them with this process. When one is lost,
this process exits too, and the engine continues the trial from its checkpoint on a new worker.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuneyard.core.family import Config, TrialContext, WorkerContext
from tuneyard.errors import TuneyardError, UnfitNode
from tuneyard.models.devices import device_count

if TYPE_CHECKING:
    from tuneyard.models.transformer.parallel import Address, ParallelTrainer

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def own_host(worker: WorkerContext) -> str:
    return ray.util.get_node_ip_address() if worker.nodes > 1 else "127.0.0.1"


def rank_trainer(worker: WorkerContext, rank: int) -> "ParallelTrainer":
    from tuneyard.data.text.task import Task
    from tuneyard.models.transformer.parallel import ParallelTrainer
    from tuneyard.models.transformer.writing.trainer import ParallelWriter

    return (ParallelWriter if Task.read(worker.data).writing else ParallelTrainer)(worker, rank)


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
            self._trainer = rank_trainer(enter(), self._rank)
        except (Exception, SystemExit) as error:
            return self._describe(error)
        return None

    def reach(self, address: "Address") -> str | None:
        from tuneyard.models.transformer.parallel import connect_store

        try:
            self._store = connect_store(address)
        except RuntimeError as error:
            return (
                f"The node {ray.util.get_node_ip_address()} cannot reach rank 0 at {address} "
                f"({error}). "
                "With --distributed, the nodes must accept each other's connections on any port."
            )
        return None

    def join(self) -> str | None:
        host = own_host(self._trainer.worker)
        return self._attempt(lambda: self._trainer.join(self._store, host))

    def start(self, config: Config, seed: int, epochs: int) -> str | None:
        return self._attempt(lambda: self._trainer.start(config, seed, epochs))

    def follow(self) -> str | None:
        return self._attempt(self._trainer.follow)

    def _attempt(self, work: Callable[[], None]) -> str | None:
        from tuneyard.models.transformer.parallel import is_broken_link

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

_group: "WorkerGroup | None" = None


def shared_group(context: TrialContext) -> "WorkerGroup":
    """This worker's group. After a trial that failed in mid-epoch, it is a new one."""
    global _group
    if _group and (_group.stopped or _group.trainer.worker != context.worker):
        _group.close()
        _group = None
    if _group is None:
        assert context.enter is not None
        _group = WorkerGroup(context.worker, context.enter)
    return _group


class WorkerGroup:
    def __init__(self, worker: WorkerContext, enter: Callable[[], WorkerContext]) -> None:
        self.stopped = False
        self._failure: str | None = None
        self._workers = _launch(worker)
        try:
            self._assemble(worker, enter)
        except BaseException:
            self.close()
            raise

    def _assemble(self, worker: WorkerContext, enter: Callable[[], WorkerContext]) -> None:
        # Each rank sees the GPUs of its node's first rank, which holds them all.
        of_others = _results(self._call_each("visible_gpus"), _PLACING_SECONDS)
        visible = [os.environ.get(VISIBLE_GPUS), *of_others]
        per_node = device_count(worker.gpus)
        preparing = [
            other.prepare.remote(enter, visible[rank - rank % per_node])
            for rank, other in enumerate(self._workers, 1)
        ]
        self.trainer = rank_trainer(worker, 0)
        _raise_first(_results(preparing), UnfitNode)

        from tuneyard.models.transformer.parallel import open_store

        # The data lies in the search's scratch folder, which is removed when the search ends.
        store, address = open_store(own_host(worker), worker.data.parent)
        _raise_first(_results(self._call_each("reach", address)))
        self._together("join", lambda: self.trainer.join(store, own_host(worker)))

    def start(self, config: Config, seed: int, epochs: int) -> None:
        """The others load the model now, or the wait would count as the first epoch's time."""
        _raise_first(_results(self._call_each("start", config, seed, epochs)))

    def lead(self, epoch: Callable[[], Result]) -> Result:
        """Runs the leader's epoch while the others follow."""
        return self._together("follow", epoch)

    def _call_each(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(other, method).remote(*arguments) for other in self._workers]

    def _together(self, method: str, work: Callable[[], Result]) -> Result:
        from tuneyard.models.transformer.parallel import is_broken_link

        calls, returned = self._call_each(method), threading.Event()
        watcher = threading.Thread(target=self._watch, args=(calls, returned), daemon=True)
        watcher.start()
        try:
            result = work()
        except BaseException as error:
            returned.set()
            if not is_broken_link(error):
                self._stop()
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
                if self.stopped:
                    return
                _give_up(f"A rank was lost: {error}")
            if self._failure:
                self._stop()  # The closed connections wake the leader.
                if not returned.wait(_GRACE_SECONDS):
                    _give_up(self._failure)
                return

    def _stop(self) -> None:
        self.stopped = True
        for other in self._workers:
            ray.kill(other)

    def close(self) -> None:
        from tuneyard.models.transformer.parallel import leave

        self._stop()
        reason = "The ranks of an earlier trial would not part."
        timer = threading.Timer(_GRACE_SECONDS, _give_up, [reason])
        timer.start()
        try:
            leave()
        finally:
            timer.cancel()


def _launch(worker: WorkerContext) -> list[Any]:
    per_node, group = device_count(worker.gpus), ray.util.get_current_placement_group()
    actor, workers = ray.remote(RankWorker), []
    for rank in range(1, worker.nodes * per_node):
        node, index = divmod(rank, per_node)
        # A node's first rank holds its whole bundle, as this process holds the first.
        bundle = {} if index else group.bundle_specs[node]
        placed = actor.options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
        )
        workers.append(placed.remote(rank))
    return workers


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


def _give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)
