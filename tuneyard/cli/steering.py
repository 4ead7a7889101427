"""The commands that change or stop a search, from any machine that sees its folder."""

from typing import Any

from tuneyard.cli.arguments import Command
from tuneyard.core.declaring import flag
from tuneyard.core.flags import COMMON_FLAGS
from tuneyard.core.process import user_name
from tuneyard.decisions.records import STEERABLE, Steered
from tuneyard.errors import InputError
from tuneyard.report.terminal import Terminal
from tuneyard.store.folder import SearchFolder


def _folder(named: str, verb: str) -> SearchFolder:
    if not named:
        raise InputError(f"{verb} needs the search's folder: {verb} DIR. `list` shows the folders.")
    return SearchFolder.find(named)


@Command("stop DIR [--trial N]")
def stop(
    named: str = "", *, trial: int | None = flag(None, "End only the trial of this number.", ge=0)
) -> None:
    """Stop a search as Ctrl-C would, or end one of its trials. Committed work is kept."""
    from tuneyard.service.steering import send

    folder = _folder(named, "stop")
    if trial is None and folder.on_sagemaker():  # Its job is billed, also before the search begins.
        from tuneyard.launch.sagemaker.launcher import stop_job

        stop_job(str(folder))
        if not folder.is_running():
            return
    request = Steered(by=user_name(), stop="search" if trial is None else trial)
    Terminal().say(send(folder, request))


@Command("steer DIR [flags] [--add JSON]", {n: COMMON_FLAGS[n] for n in STEERABLE}, open_ended=True)
def steer(
    named: str = "",
    /,
    *,
    add: str | None = flag(None, "Settings for one more trial. What they leave out is drawn."),
    **flags: Any,
) -> None:
    """Change a running or stopped search. Its trials so far stay, and teach the sampler.

    Give a hyperparameter its new values as in a search, for the trials that have not begun:

      steer DIR --lr 'loguniform(1e-4,1e-3)'    narrow or move a range
      steer DIR --optimizer '[adam,adamw]'      drop the other values
      steer DIR --add '{"lr": 0.0003}'          try these settings next
    """
    from tuneyard.service.steering import change, send

    folder = _folder(named, "steer")
    Terminal().say(send(folder, change(folder.read_state().spec, flags, add)))
