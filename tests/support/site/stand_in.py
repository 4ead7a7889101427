"""Hands a Python process's work to `support/fork_server.py`, which has imported the libraries.

The process stays behind as a stand-in: it passes signals on, ends as its fork does, and if it is
killed, so is the fork. Where TEST_FORK_SERVER is not set, every process does its own work.
"""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress

_RAYS_PROGRAMS = (
    "/ray/_private/workers/default_worker.py",
    "/ray/_private/workers/setup_worker.py",
    "/ray/_private/runtime_env/agent/main.py",
    "/ray/dashboard/agent.py",
)
_OUR_HELPERS = ("tuneyard.tracking", "tuneyard.cli.doctor", "tuneyard.app.predicting")
READ_ON_IMPORT = ("HF_", "JAX_", "TRANSFORMERS_")
"""A process does its own work if it sets a variable of these kinds otherwise than the server."""


def import_settings():
    return {name: value for name, value in os.environ.items() if name.startswith(READ_ON_IMPORT)}


def _is_wanted():
    """Whether Ray or Tuneyard started this process for its work, or a test with `-X fork`."""
    if sys.orig_argv[1:3] == ["-P", "-c"] and any(n in sys.orig_argv[3] for n in _OUR_HELPERS):
        return True
    is_the_apps = "TUNEYARD_FLAG_AT_FAULT" in os.environ and sys.argv[0].endswith("tune_main.py")
    is_supervised = "TUNEYARD_HANDOVER" in os.environ and sys.orig_argv[1:3] == ["-P", "-c"]
    return (
        is_the_apps
        or is_supervised
        or "fork" in sys._xoptions
        or sys.argv[0].endswith(_RAYS_PROGRAMS)
    )


def hand_over(site_file):
    """Returns only if this process must do its own work. The fork first runs `site_file`."""
    if not ((address := os.environ.get("TEST_FORK_SERVER")) and _is_wanted()):
        return
    request = {
        "site_file": site_file,
        "orig_argv": sys.orig_argv,
        "argv": sys.argv,
        "path": sys.path,
        "safe_path": sys.flags.safe_path,
        "cwd": os.getcwd(),  # noqa: PTH109
        "environ": dict(os.environ),
        "import_settings": import_settings(),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
        if not (pid := server.recv(32)):
            return

        def pass_on(number, frame):
            with suppress(ProcessLookupError):
                os.kill(int(pid), number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, pass_on)
        code = int(server.recv(32) or 1)
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
