"""How much room a search has on its cluster, beside other searches and programs.

Each search posts a claim in Ray's key-value store, reads the others', and works out its own share.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Mapping

import ray

from tuneyard.decisions.controller import Controller
from tuneyard.decisions.records import Key
from tuneyard.decisions.shares import Claim, shares
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import Cluster
from tuneyard.engine.job import Job
from tuneyard.engine.resources import trials_at_once, trials_that_fit

_NAMESPACE = "tuneyard-claims"
_STALE = 15
"""Seconds after which a claim is taken to be a dead driver's."""
_BRIEF = 2
"""Seconds without a worker that are no wait yet. Ray takes a moment to place any trial."""


class Room:
    def __init__(self, controller: Controller, cluster: Cluster, job: Job) -> None:
        self._controller, self._cluster, self._job = controller, cluster, job
        self.issued: dict[Key, Job] = {}
        """What each task has asked of Ray."""
        self.has_more = True
        """False while the controller has no further task to give."""
        self._claim = Claim(search=job.spec.id, need={}, wants=0, since=time.time())
        self._unplaced_since: dict[Key, float] = {}
        self._foreign: deque[dict[str, float]] = deque(maxlen=4)
        """What other programs held at the last few counts. The smallest counts, since a worker
        that a search has only just started is in no claim yet."""
        self.update(set(), {})
        controller.share = max(1, controller.share)  # Tune's loop begins with a trial.

    @property
    def _most(self) -> int:
        """How many tasks it would have out if it were alone."""
        cluster, spec = self._cluster, self._controller.spec
        return trials_at_once(spec, cluster.resources, cluster.nodes, cluster.autoscales)

    @property
    def limit(self) -> float:
        return min(self._most, self._controller.share)

    def update(self, placed: set[Key], held: Mapping[str, float]) -> None:
        """Sets the search's share, takes back waiting tasks beyond it, and journals what waits."""
        controller, cluster, now, last = self._controller, self._cluster, time.time(), self._claim
        current = controller.running.keys() | controller.state.waiting_trials
        self.issued = {key: job for key, job in self.issued.items() if key in current}
        trials = len(placed) or (1 if held else 0)  # Between two trials, it keeps its worker.
        wants = self._most if self.has_more else len(controller.running)
        self._claim = Claim(
            search=last.search,
            need=self._mean_need(),
            wants=wants if trials_that_fit(self._job.spec, cluster.resources, cluster.nodes) else 0,
            trials=trials,
            held=dict(held),
            since=last.since if bool(trials) == bool(last.trials) else now,
            at=now,
        )
        if not cluster.local:
            controller.share = self._share()
        unplaced = [key for key in controller.running if key not in placed]
        while unplaced and len(controller.running) > controller.most_tasks:
            controller.withdraw(unplaced.pop())
        since = self._unplaced_since = {one: self._unplaced_since.get(one, now) for one in unplaced}
        waiting = [key for key in since if now - since[key] >= _BRIEF]
        if trials or cluster.local or now - self._claim.since < _BRIEF:
            controller.note_waiting(waiting, search=False)
        else:
            controller.note_waiting(waiting, search=True, ago=now - self._claim.since)

    def _mean_need(self) -> dict[str, float]:
        """What its unfinished trials take. In `auto`, only some of them need a card."""
        need, jobs = Counter[str](), [*self.issued.values()] or [self._job]
        for bundle in (bundle for job in jobs for bundle in job.all_bundles):
            need.update(bundle)
        return {name: total / len(jobs) for name, total in need.items() if total}

    def _share(self) -> float:
        own, cluster = self._claim, self._cluster
        ray_compat.kv_put(own.search, own.model_dump_json(), namespace=_NAMESPACE)
        if not (others := self._other_claims()):
            self._foreign.clear()
            return math.inf
        claims = [own.model_copy(update={"wants": self._most}), *others]
        given = shares(self._capacity(claims), claims)
        # An autoscaler grows only for tasks that wait. They must not take another search's share.
        beyond = self._most - trials_that_fit(self._job.spec, cluster.resources, cluster.nodes)
        all_served = all(other.trials >= given[other.search] for other in others)
        return given[own.search] + (max(0, beyond) if cluster.autoscales and all_served else 0)

    def _other_claims(self) -> list[Claim]:
        names = {*ray_compat.kv_list("", namespace=_NAMESPACE)} - {self._claim.search.encode()}
        texts = filter(None, (ray_compat.kv_get(name, namespace=_NAMESPACE) for name in names))
        claims = [*map(Claim.model_validate_json, texts)]
        for claim in [one for one in claims if self._claim.at - one.at > _STALE]:
            ray_compat.kv_delete(claim.search, namespace=_NAMESPACE)
            claims.remove(claim)
        return claims

    def _capacity(self, claims: list[Claim]) -> dict[str, float]:
        """The cluster's resources, less what programs that make no claim hold."""
        total, free = ray.cluster_resources(), ray.available_resources()
        ours = {name: sum(claim.held.get(name, 0) for claim in claims) for name in total}
        self._foreign.append({n: max(0, total[n] - free.get(n, 0) - ours[n]) for n in total})
        return {n: total[n] - min(one.get(n, 0) for one in self._foreign) for n in total}

    def close(self) -> None:
        ray_compat.kv_delete(self._claim.search, namespace=_NAMESPACE)
