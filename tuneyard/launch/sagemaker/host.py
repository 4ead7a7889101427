"""One host of a job. The first runs the search, and the others lend it their CPUs and GPUs.

The launcher has written the spec, so the first start and a restart are both a resume.
"""

import json
import os
import sys
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

from tuneyard import api
from tuneyard.engine.signals import Interrupted, catching_signals
from tuneyard.errors import SearchFailed, TuneyardError
from tuneyard.launch.sagemaker import forming
from tuneyard.launch.sagemaker.record import Layout
from tuneyard.s3 import S3Path, download, place
from tuneyard.store.folder import SearchFolder

_REASON_LENGTH = 1000
"""SageMaker keeps the first 1,024 characters."""


def main(channel: Path) -> int:
    root = channel.parents[2]
    try:
        _serve(channel, root)
    except Interrupted as interrupt:
        print("Stopped by a signal. The search's committed work is on S3.")
        return 128 + interrupt.number
    except TuneyardError as error:
        print(f"Error: {error}", file=sys.stderr)
        _leave_reason(root, str(error))
        return 1
    except Exception as error:
        traceback.print_exc()
        _leave_reason(root, f"{type(error).__name__}: {error}")
        return 1
    return 0


def _serve(channel: Path, root: Path) -> None:
    job = json.loads((channel / "job.json").read_bytes())
    resources = json.loads((root / "input" / "config" / "resourceconfig.json").read_bytes())
    hosts, own = sorted(resources["hosts"]), resources["current_host"]
    folder = SearchFolder(place(job["search"]))
    meeting = Layout(folder.path).meeting(job["name"])
    if interface := resources.get("network_interface_name"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with catching_signals() as signals:
        if own != hosts[0]:
            forming.lend(own, meeting)
            return
        # Alone, the search starts its own Ray, as it does on any machine.
        with forming.head(own, len(hosts), meeting, signals) if hosts[1:] else nullcontext():
            _search(folder)
        assert isinstance(folder.best, S3Path)
        download(folder.best, root / "model")


def _search(folder: SearchFolder) -> None:
    try:
        api.search(resume=str(folder))
    except SearchFailed as error:
        # The journal has the cause without the advice, whose commands are for this container.
        # If this run failed before it began, the cause there is an earlier job's.
        with suppress(OSError):
            if (ended := folder.read_state().ended) and ended.error and ended.error in str(error):
                raise SearchFailed(ended.error) from None
        raise


def _leave_reason(root: Path, reason: str) -> None:
    if len(reason) > _REASON_LENGTH:  # A traceback ends with what matters most.
        kept = _REASON_LENGTH // 3
        reason = f"{reason[:kept]}\n...\n{reason[-2 * kept :]}"
    (root / "output").mkdir(exist_ok=True)
    (root / "output" / "failure").write_text(reason, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
