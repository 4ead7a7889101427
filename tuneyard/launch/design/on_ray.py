"""Runs rows on a Ray cluster, or on this machine."""

import os
from collections.abc import Sequence

from tuneyard import api
from tuneyard.console.terminal import Terminal
from tuneyard.engine.cluster import open_cluster
from tuneyard.engine.preflight import Preflight
from tuneyard.engine.resources import allot
from tuneyard.engine.signals import catching_signals
from tuneyard.errors import InputError
from tuneyard.launch.design.faults import Faults
from tuneyard.launch.design.options import Options
from tuneyard.launch.design.plan import Run
from tuneyard.launch.design.table import Design
from tuneyard.scratch import scratch_folder
from tuneyard.store.folder import SearchFolder
from tuneyard.tracking.address import tracking_uri


class OnRay:
    def __init__(self, options: Options, terminal: Terminal) -> None:
        self._options, self._terminal, self._flags = options, terminal, dict(options.running)
        # Said outright, or a resumed row would go back to the cluster that it began on.
        self._flags.setdefault("address", os.environ.get("RAY_ADDRESS") or "local")

    def check(self, design: Design, runs: Sequence[Run]) -> None:
        """Whether the cluster has the nodes for every row, and they can write the folders."""
        tracking_uri(self._flags.get("mlflow"))
        spec, faults = self._options.bare_spec(), Faults(design.table)
        with (
            catching_signals() as signals,
            scratch_folder() as scratch,
            open_cluster(spec, scratch) as cluster,
        ):
            signals.install()
            try:
                cluster.allot(lambda seconds: None)
            except InputError as error:
                advice = ", or leave out --strict_resources"
                raise InputError(str(error).replace(advice, "")) from None
            for run in runs:
                spanning = spec.model_copy(update={"num_nodes": run.row.num_nodes})
                with faults.blaming(run.row.number, design.headings["num_nodes"]):
                    allot(spanning, cluster.nodes, cluster.local, cluster.autoscales)
            faults.refuse()
            preflight = Preflight(cluster, signals, self._terminal.warn)
            for home in {run.folder.path.parent.parent for run in runs}:
                preflight.run(spec, SearchFolder(home), scratch, None, dry_run=True)

    def run(self, run: Run) -> None:
        address = str(run.folder.path)
        if run.folder.exists():
            api.search("text", resume=address, data=run.flags["data"], **self._flags)
        else:
            api.search("text", output=address, **run.flags, **self._flags)
