"""A job's entry point, on every host: installs Tuneyard, and then runs its `host`.

It is uploaded as a file of its own, and can import the standard library only. It runs `host` as
a child process, so that it can give SageMaker a failure reason even if that child crashes.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_STOPPED = 128 + signal.SIGTERM
_PIP_SETTINGS = {
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # The container lasts for this job only.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
}


class Children:
    """Runs one program at a time, and passes SageMaker's SIGTERM on to it."""

    def __init__(self) -> None:
        self.stopped = False
        self._running: list[subprocess.Popen] = []
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, *_: object) -> None:
        self.stopped = True
        for child in self._running:
            child.terminate()

    def python(self, arguments: list[Any], **options: Any) -> int:
        child = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
        self._running = [child]
        if self.stopped:
            child.terminate()
        return child.wait()


def run(channel: Path, work: Path, children: Children) -> str:
    """Returns why the job failed, if it did."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"Tuneyard needs Python 3.11 or newer, and the image has {sys.version.split()[0]}."
    print("Installing Tuneyard's libraries.", flush=True)
    site, log = work / "site", work / "pip.log"
    with log.open("w") as output:
        pip = ["-m", "pip", "install", "--quiet", "-r", channel / "requirements.txt"]
        failed = children.python(pip, stdout=output, stderr=output, env=_PIP_SETTINGS | os.environ)
    print(said := log.read_text(errors="replace").strip(), flush=True)
    if failed:
        return f"pip could not install Tuneyard's libraries. It ended with:\n{said[-900:]}"
    # First on the path, this copy comes before any Tuneyard that the image holds.
    shutil.unpack_archive(channel / "tuneyard.zip", site)
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    host = ["-P", "-m", "tuneyard.launch.sagemaker.host", channel]
    code = children.python(host, cwd=work, env=os.environ | variables)
    if code == -signal.SIGKILL:
        return "Tuneyard was killed, most likely for lack of memory. Try a larger instance type."
    return f"Tuneyard ended with status {code}. The job's log has the rest." if code else ""


def main() -> int:
    channel, children = Path(__file__).absolute().parent, Children()
    with tempfile.TemporaryDirectory(prefix="tuneyard-job-") as work:
        reason = run(channel, Path(work), children)
    if not reason:
        return 0
    if children.stopped:
        return _STOPPED
    failure = channel.parents[2] / "output" / "failure"
    if not failure.exists():  # A reason that `host` left is more exact.
        print(reason, file=sys.stderr)
        failure.parent.mkdir(exist_ok=True)
        failure.write_text(reason, encoding="utf-8")
    return 1


if __name__ == "__main__":
    sys.exit(main())
