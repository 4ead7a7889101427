"""Tells a trial's own fault from the machine's, and words each for the user."""

import bdb
import errno
import re
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

from tuneyard.core.process import hidden_library
from tuneyard.core.s3 import S3Error
from tuneyard.decisions.tasks import TrialTask
from tuneyard.engine.job import Job
from tuneyard.errors import FROM_OPTUNA, TuneyardError, UnfitNode
from tuneyard.store.checkpoints import UnwritableCheckpoint

_NOT_THE_USERS = (str(Path(__file__).parents[1]) + "/", str(Path(ray.__file__).parent) + "/")
_OPTUNA_METHOD = re.compile(r"suggest_\w+|should_prune|set_user_attr|report|number")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TrialFault(TuneyardError):
    """A trial's code broke its contract. The message says it all, so no traceback is shown."""


class TrialLost(TuneyardError):
    """A trial's program was killed from outside. It goes on from its last checkpoint."""


class SearchFault(TuneyardError):
    """A trial's code broke a rule that stops the whole search. The trial stays as it is."""


def is_pruning(error: BaseException) -> bool:
    optuna = sys.modules.get("optuna")
    return bool(optuna and isinstance(error, optuna.TrialPruned))


def describe(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    text = str(error) if isinstance(error, TuneyardError) else "".join(lines).rstrip()
    method = isinstance(error, AttributeError) and isinstance(error.obj, dict) and error.name
    if _OPTUNA_METHOD.fullmatch(method or ""):  # An `objective(trial)` got a dict for its trial.
        text += f"\n\n{FROM_OPTUNA}"
    # A file name in another encoding would otherwise not go into JSON.
    return (text + hidden_library(text)).encode(errors="backslashreplace").decode()


def memory_kills() -> int:
    """How many processes Linux has ended on this machine for lack of memory."""
    with suppress(OSError, IndexError):
        return int(re.findall(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[0])
    return 0


def describe_death(error: BaseException | None, out_of_memory: bool) -> str:
    """Why a worker died. The text of Ray's `error` guesses at memory whatever the cause was."""
    if out_of_memory or isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Its worker ran out of memory. Lower --concurrency or the batch size."
    if "Traceback" in str(error):
        return f"Its worker could not start.\n{error}{hidden_library(str(error))}"
    return (
        "Its worker died with no Python error: by os._exit, a crash in native code, a signal "
        "from outside or, for a trial on several devices, a failed connection between them."
    )


class SaveFailed(TuneyardError):
    """A save hook raised. Libraries hide a full disk in many errors, so any stops the search."""


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """Around a write to this folder: turns any error into one that stops the search."""
    try:
        yield
    except bdb.BdbQuit:
        raise
    except Exception as error:
        # Looked at now, before the half-written files are removed.
        if _is_full_disk(error) or shutil.disk_usage(folder).free < 2**20:
            raise OSError(errno.ENOSPC, f"no room for a checkpoint: {error}") from error
        raise SaveFailed(f"A checkpoint could not be saved.\n{describe(error)}") from error


def not_the_trials_fault(error: BaseException, task: TrialTask, job: Job) -> str | None:
    """Why an error outside training should stop the search, and leave the trial as it is."""
    if isinstance(error, UnfitNode) or (job.shipment and isinstance(error, ImportError)):
        return f"The node {ray.util.get_node_ip_address()} cannot run trials.\n{describe(error)}"
    copy = job.space_file.parent if job.space_file else None
    names_the_copy = copy and copy.name == "code" and str(copy) in str(error)
    if isinstance(error, FileNotFoundError) and names_the_copy:
        return (
            "The search's copy of the code holds only its .py files. Name the original space file "
            f"before --resume, or put the missing file in code/.\n{describe(error)}"
        )
    if task.checkpoint:
        name = task.trial.name.capitalize()
        return f"{name} could not go on from its checkpoint.\n{describe(error)}"
    return None


def is_storage_fault(error: BaseException) -> bool:
    """Whether it is one that stops the search, since failing the trial would throw away work."""
    return isinstance(error, UnwritableCheckpoint | SaveFailed | S3Error) or _is_full_disk(error)


def _is_full_disk(error: BaseException | None) -> bool:
    """Looks at its causes and its words too, since frameworks wrap the system's error."""
    while error is not None:
        if getattr(error, "errno", None) in _FULL or "No space left on device" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def storage_failure(error: BaseException) -> str:
    if isinstance(error, SaveFailed):
        return str(error)
    if _is_full_disk(error):
        fix = "Free some space, or move the search folder, and resume."
        return f"The disk is full ({error}). {fix}"
    return f"The search folder cannot be written ({error}). Mend that, and resume."
