"""`doctor`: checks this machine's frameworks and cards, and the fast paths on them.

Each framework is tried on each card in a process of its own, which may crash or hang.
"""

import logging
import os
import pkgutil
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import psutil
from filelock import FileLock
from pydantic import BaseModel

from tuneyard.core.extras import lacking
from tuneyard.core.family import ModelFamily
from tuneyard.core.process import calling, command, short_lived
from tuneyard.core.registry import families, family_named
from tuneyard.core.scratch import scratch_folder
from tuneyard.models.agreement import disagreement
from tuneyard.models.driver import Driver, read_driver
from tuneyard.report.terminal import Terminal, size
from tuneyard.spec.new import library_versions

_TIMEOUT_SECONDS = 180
"""After this, a check is taken to hang. It includes waiting for the others on its card."""
_RESULT = "check.json"
_VARIABLES = ("CUDA_", "XLA_", "JAX_", "KERAS_", "TF_", "PYTORCH_", "NCCL_", "LD_LIBRARY_PATH")
"""The beginnings of those that a bug report needs. None of them holds a password."""
_GPU_PACKAGES = ("nvidia", "jaxlib", "jax-cuda", "jax_cuda", "triton", "cuda")


class Check(BaseModel):
    """One kind of model, on one backend and one device."""

    family: str
    backend: str
    """Empty if the family has no choice."""
    libraries: list[str]
    card: int | None
    """None for the CPU."""
    agree: bool | None = None
    """None if the paths could not be compared."""
    epoch_ms: dict[str, float] = {}
    """By path, the fast one first."""
    can_use_card: bool = True
    problem: str | None = None
    output: str = ""
    """The end of what its process printed, if that failed."""

    @property
    def name(self) -> str:
        device = "the CPU" if self.card is None else f"card {self.card}"
        return f"{' with '.join(self.libraries)} on {device}"


def examine() -> dict[str, Any]:
    """What `doctor --json` prints."""
    driver = read_driver()
    checks = [
        Check(family=one.name, backend=backend, libraries=[*one.libraries(backend)[:2]], card=card)
        for card in range(len(driver.cards)) or [None]
        for one in families()
        if one.self_test and not lacking(one.extra)
        for backend in one.rank_backends("auto", None, (), gpu=True) or [""]
    ]
    with scratch_folder() as scratch, ThreadPoolExecutor(len(checks)) as pool:
        checks = list(pool.map(partial(_in_own_process, scratch), checks))
    installed = {one.name: one.version for one in metadata.distributions()}
    return {
        "problems": _problems(driver, checks),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "versions": library_versions(),
        "unchecked": [
            f"A check of {what} needs {lack}"
            for what, extra in (("transformers", "text"), ("TensorFlow", "tensorflow"))
            if (lack := lacking(extra))
        ],
        "gpu_packages": {n: installed[n] for n in installed if str(n).startswith(_GPU_PACKAGES)},
        "variables": {n: value for n, value in os.environ.items() if n.startswith(_VARIABLES)},
        "driver": asdict(driver),
        "checks": [check.model_dump() for check in checks],
    }


def _problems(driver: Driver, checks: list[Check]) -> list[str]:
    """A family needs only one backend on a card, and no environment can hold CUDA for both."""
    covered = {(check.family, check.card) for check in checks if check.agree}
    problems = [driver.problem] if driver.problem else []
    for check in checks:
        if check.problem and (check.can_use_card or (check.family, check.card) not in covered):
            problems.append(f"{check.name}: {check.problem}")
            covered.add((check.family, check.card))
    return problems


def print_findings(terminal: Terminal, found: dict[str, Any]) -> None:
    driver, versions = found["driver"], found["versions"]
    machine = f"{found['cores']} cores, {size(found['memory'])}, {found['platform']}"
    terminal.say(f"Python {found['python']}; {machine}")
    terminal.say(", ".join(f"{name} {version}" for name, version in versions.items()))
    if driver["cuda"] is None:
        terminal.say("No NVIDIA driver, so searches run on the CPU.")
    else:
        cards = "" if driver["cards"] else " It shows no card."
        terminal.say(f"NVIDIA driver {driver['version']}, for CUDA up to {driver['cuda']}.{cards}")
    for number, card in enumerate(driver["cards"]):
        about = f"{size(card['memory_bytes'])}, compute capability {card['capability']}"
        terminal.say(f"Card {number}: {card['name']}, {about}")
    for check in map(Check.model_validate, found["checks"]):
        verdict = {True: "the paths agree", False: "the paths differ", None: "not run"}[check.agree]
        terminal.say(f"\n{check.name}: {verdict if check.can_use_card else 'no use of it'}", "bold")
        for path, milliseconds in check.epoch_ms.items():
            terminal.say(f"  {milliseconds:8,.1f} ms an epoch  {path}")
    for line in found["unchecked"]:
        terminal.say(f"\n{line}")
    for problem in found["problems"]:
        terminal.say(f"\nProblem: {problem}", "red")
    if not found["problems"]:
        terminal.say("\nNo problems.", "green")


def _in_own_process(scratch: Path, check: Check) -> Check:
    folder = Path(mkdtemp(dir=scratch))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = "" if check.card is None else visible.split(",")[check.card] if visible else check.card
    variables = {"CUDA_VISIBLE_DEVICES": str(card), "XDG_CACHE_HOME": str(folder / "cache")}
    try:
        done = subprocess.run(
            [*calling(__name__, "main"), check.model_dump_json()],
            cwd=folder,
            env=os.environ | variables | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        again = f"Run `{command('doctor')}` again when the machine is idle."
        return check.model_copy(update={"problem": f"It took over {_TIMEOUT_SECONDS} s. {again}"})
    if (folder / _RESULT).exists():
        return Check.model_validate_json((folder / _RESULT).read_bytes())
    reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    problem = f"It failed ({reason}). {_reinstall(check)}"
    return check.model_copy(update={"problem": problem, "output": done.stderr[-4000:]})


def _reinstall(check: Check) -> str:
    build = "" if check.card is None else " Then doctor names the CUDA build that suits this card."
    return (
        f"Install afresh, with `rm -rf .venv && make install` in Tuneyard's folder.{build} If that "
        f"does not help, report it with the output of `{command('doctor', '--json')}`."
    )


@short_lived()
def main() -> None:
    """A check's process. It writes the result into its working folder."""
    check = Check.model_validate_json(sys.argv[1])
    family = family_named(check.family)
    assert family
    family.use_backend(check.backend)
    family.trainer_class()
    if check.card is not None and (problem := family.gpu_problem(1)):
        check.can_use_card, check.problem = False, problem
    else:
        _compare_paths(check, family)
    Path(_RESULT).write_text(check.model_dump_json(), encoding="utf-8")


def _compare_paths(check: Check, family: ModelFamily) -> None:
    train = pkgutil.resolve_name(str(family.self_test))
    logging.getLogger("tuneyard").addHandler(fallbacks := BufferingHandler(capacity=100))
    with FileLock(Path.cwd().parent / f"device-{check.card}.lock"):  # Timed one at a time.
        fast, plain = train(Path.cwd(), int(check.card is not None))
    check.epoch_ms = {run.name: round(1000 * run.epoch_seconds, 1) for run in (fast, plain)}
    faults = [record.getMessage() for record in fallbacks.buffer]
    if difference := disagreement(fast.changes, plain.changes):
        faults.append(f"The fast path differs from the plain one {difference}.")
    check.agree = not faults
    check.problem = " ".join([*faults, _reinstall(check)]) if faults else None
