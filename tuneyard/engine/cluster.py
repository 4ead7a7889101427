"""The Ray cluster that a search runs on: its own local one, or one that exists already."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from tuneyard.engine import ray_compat
from tuneyard.engine.checks import Waiting, wait_for
from tuneyard.engine.joining import joined
from tuneyard.engine.loopback import local_ray, token_file
from tuneyard.engine.nodes import autoscaler_question, live_nodes
from tuneyard.engine.resources import Allotment, Node, allot, trials_at_once, trials_that_fit
from tuneyard.engine.signals import Interrupted, Signals
from tuneyard.errors import SearchFailed
from tuneyard.spec import SearchSpec

_RECOUNT = 2.0
"""Seconds between two counts of the nodes."""


class Cluster:
    """An existing cluster is joined at once, so that it can be checked. A local one starts late."""

    def __init__(self, spec: SearchSpec, scratch: Path, stack: ExitStack) -> None:
        self._spec, self._scratch = spec, scratch
        self.stack = stack
        """What is entered here is left before Ray stops."""
        self._dashboard = ""
        address = spec.address or os.environ.get("RAY_ADDRESS")
        self.borrowed = ray.is_initialized()
        """Whether the caller started Ray, which then outlives the search."""
        self.local = not self.borrowed and address in (None, "", "local")
        if not self.local and not self.borrowed:
            self._dashboard = stack.enter_context(joined(str(address), scratch)).dashboard_url or ""
        self._started = not self.local
        self.nodes = [this_machine()] if self.local else live_nodes()
        self.alone = self.local or (len(self.nodes) == 1 and ray_compat.started_the_head())
        """Whether this process started the only node, which so has its files and its rights."""
        self._counted_at = time.monotonic()
        self.autoscales = False
        self.allotment = Allotment(0, 1, [])

    def allot(self, waiting: Waiting) -> None:
        """Settles what each trial gets, or refuses."""
        if not self.alone and (question := autoscaler_question()):
            wait_for([question], waiting)
            try:
                self.autoscales = ray.get(question)
            except ray.exceptions.RayError:
                self.autoscales = False  # The check of the nodes says what is wrong.
        self.allotment = allot(self._spec, self.nodes, self.local, self.autoscales)

    def do_without_gpus(self, notice: str) -> None:
        on_cpu = self._spec.model_copy(update={"gpu": 0})
        self.allotment = allot(on_cpu, self.nodes, self.local, self.autoscales)
        self.allotment.notices.append(notice)

    def start(self, signals: Signals) -> None:
        if self._started:
            return
        self._started, node = True, self.nodes[0]
        options = {"num_cpus": int(node.cpus), "num_gpus": int(node.gpus)}
        running = local_ray(self._scratch, include_dashboard=self._spec.dashboard, **options)
        try:
            with signals.held():
                self.stack.enter_context(running)
        except SystemExit:
            raise Interrupted(signal.SIGTERM) from None  # From Ray's own handler.
        except Exception as error:
            signals.check()
            raise SearchFailed(f"Ray could not start: {error}") from error
        signals.check()

    def stop(self) -> None:
        self.stack.close()

    def dashboard(self) -> str | None:
        """The dashboard's address: None while it starts, and "" if there is none."""
        ours = self.local and self._started and self._spec.dashboard
        return ray_compat.dashboard_address() if ours else self._dashboard

    @property
    def concurrency(self) -> int:
        """How many trials to have out, on the nodes as they were last counted."""
        return trials_at_once(self._spec, self.allotment, self.nodes, self.autoscales)

    def recount(self, say: Callable[[str], None]) -> None:
        """Follows the nodes as they come and go."""
        if self.local or time.monotonic() - self._counted_at < _RECOUNT:
            return
        before, self.nodes, self._counted_at = self.nodes, live_nodes(), time.monotonic()
        news = [f"The node {node.address} has left." for node in before if node not in self.nodes]
        news += [
            f"The node {node.address} has joined." for node in self.nodes if node not in before
        ]
        if news:
            fit = trials_that_fit(self._spec, self.allotment, self.nodes)
            say(f"{' '.join(news)} Trials that fit now: {fit}.")

    def explain_wait(self) -> str:
        given, nodes = self.allotment, self.nodes if self.local else live_nodes()
        need = f"A trial needs {self._spec.cpu:g} CPU and {given.gpus:g} GPU"
        need += f" on each of {given.nodes} nodes" if given.nodes > 1 else ""
        if trials_that_fit(self._spec, given, nodes):
            free = ray.available_resources()
            return (
                f"{need}; {free.get('CPU', 0):g} and {free.get('GPU', 0):g} are not reserved. "
                "Other jobs may hold the cluster, or a trial's setup is slow."
            )
        largest = max(nodes, key=lambda node: (node.gpus, node.cpus))
        awaited = (
            "the autoscaler to add a node; `ray status` shows whether it can"
            if self.autoscales
            else "a node to join; or stop the search, and resume it with less for each trial"
        )
        return (
            f"{need}. Live nodes: {len(nodes)}, the largest with {largest.cpus:g} CPU and "
            f"{largest.gpus:g} GPU. Waiting for {awaited}."
        )

    def has_room(self) -> bool:
        return trials_that_fit(self._spec, self.allotment, self.nodes) > 0

    def login(self) -> str:
        """How to get the token that the dashboard asks for."""
        file = token_file(self._scratch) if self.local else None
        return f"the token is in {file}" if file else "`ray get-auth-token` prints the token"


@contextmanager
def open_cluster(spec: SearchSpec, scratch: Path) -> Iterator[Cluster]:
    with ExitStack() as stack:
        yield Cluster(spec, scratch, stack)


def this_machine() -> Node:
    """Counted as Ray would count it, without starting Ray."""
    cpus, gpus = ray_compat.detected_resources()
    return Node(max(1, min(cpus, _usable_cores())), gpus)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
