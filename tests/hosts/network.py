"""Separate hosts on one Linux machine, joined by a bridge that has no route out.

Each host has its own address, name, processes, /tmp and home folder.
"""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from support.running import ROOT

ADDRESSES = {
    "head": "10.77.0.1",
    "worker1": "10.77.0.2",
    "worker2": "10.77.0.3",
    "service": "10.77.0.4",
    "laptop": "10.77.0.5",
}

# A host's first process. It ends when its input closes, and the kernel then kills all the others,
# so nothing outlives a pytest that was killed. The descriptors reach folders that a mount covers.
_BOOT = """
set -e
name=$1 disk=$2 checkout=$3 venv=$4 sees_checkout=$5
exec 3<"$checkout" 4<"$venv"
reveal() { mkdir -p "$2"; mount --no-canonicalize --bind "/proc/self/fd/$1" "$2"; }
hostname "$name"
mount --bind "$disk/hosts" /etc/hosts
mount -t tmpfs none /dev/shm
mount -t tmpfs none "$checkout"
mount --bind "$disk" /tmp
if [ "$sees_checkout" = True ]; then reveal 3 "$checkout"; fi
reveal 4 "$venv"
exec 3<&- 4<&-
echo ready
cat
exit
"""


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True)


def wait_until(condition, what, seconds=600):
    """The first true value of `condition()`. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting until {what}."
        time.sleep(1)
    return value


class Host:
    """The test reaches the host's /tmp as `disk`, and its working folder as `work`."""

    def __init__(self, name, bridge, disk: Path, env):
        self.name, self.address = name, ADDRESSES[name]
        self.disk, self.work, self.home = disk, disk / "work", disk / "home"
        self._bridge, self._namespace = bridge, f"{bridge}-{name}"
        self._env = env | {"HOME": "/tmp/home"}
        self._started = []

    def boot(self, cleanup: ExitStack, sees_checkout):
        for folder in (self.work, self.home):
            folder.mkdir(parents=True)
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.disk / "hosts").write_text("".join(f"{at} {name}\n" for name, at in names.items()))

        ip(f"netns add {self._namespace}")
        cleanup.callback(ip, f"netns delete {self._namespace}")
        ip(f"-n {self._bridge} link add {self.name} type veth peer eth0 netns {self._namespace}")
        ip(f"-n {self._bridge} link set {self.name} master switch up")
        ip(f"-n {self._namespace} address add {self.address}/24 dev eth0")
        for link in ("lo", "eth0"):
            ip(f"-n {self._namespace} link set {link} up")

        command = ["ip", "netns", "exec", self._namespace, "unshare", "--mount", "--uts", "--pid"]
        command += ["--kill-child", "--mount-proc", "sh", "-c", _BOOT, "boot", self.name]
        command += [self.disk, ROOT, sys.prefix, str(sees_checkout)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        holder = cleanup.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        cleanup.callback(self._power_off)
        assert holder.stdout.readline() == "ready\n", f"{self.name} did not boot."
        (self._first,) = psutil.Process(holder.pid).children()

    def _power_off(self):
        def is_empty():
            pids = ip(f"netns pids {self._namespace}").split()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            return not pids

        wait_until(is_empty, f"{self.name} has no processes", 60)
        for process in self._started:
            process.wait()

    def _inside(self, command):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--uts", "--pid"]
        return [*enter, "env", "--chdir=/tmp/work", *map(str, command)]

    def run(self, *command, expect=0, env=None):
        """Runs a command to its end, and adds what it printed to commands.log."""
        done = subprocess.run(
            self._inside(command),
            env=self._env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
        )
        said = f"$ {shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
        with (self.disk / "commands.log").open("a") as log:
            print(said, file=log)
        assert done.returncode == expect, said
        return done

    def start(self, name, *command, **options):
        """Starts a command in the background, with its output in NAME.log."""
        with (self.disk / f"{name}.log").open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            process = subprocess.Popen(
                self._inside(command), env=self._env, start_new_session=True, **options
            )
        self._started.append(process)
        return process

    def processes(self, text=""):
        """The host's processes that have `text` in their command line."""
        found = []
        for pid in map(int, ip(f"netns pids {self._namespace}").split()):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if text in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def cut_cable(self):
        ip(f"-n {self._bridge} link set {self.name} down")

    def restore_cable(self):
        ip(f"-n {self._bridge} link set {self.name} up")


@contextmanager
def booted_hosts(folder: Path, env, with_checkout):
    """The hosts by name. All see the venv, but only those in `with_checkout` see the source."""
    bridge = f"tuneyard-{secrets.token_hex(4)}"
    with ExitStack() as cleanup:
        ip(f"netns add {bridge}")
        cleanup.callback(ip, f"netns delete {bridge}")
        ip(f"-n {bridge} link add switch up type bridge")
        hosts = {name: Host(name, bridge, folder / name, env) for name in ADDRESSES}
        for name, host in hosts.items():
            host.boot(cleanup, sees_checkout=name in with_checkout)
        yield hosts
