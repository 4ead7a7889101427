"""The errors that users see."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

TELL_FLAG = "TUNEYARD_FLAG_AT_FAULT"
"""Set by the app. The command line then prints its text and an error's flag, and no `syntax`."""

FROM_OPTUNA = """\
An Optuna objective(trial) runs here in two parts: one suggests the settings, and one trains.
  def suggest(trial):
      trial.suggest_float("lr", 1e-5, 1e-1, log=True)
  def train(config):
      return fit(config["lr"])  # For trial.report, call ray.tune.report({"loss": ...}).
  tuneyard.search(tuneyard.SearchSpace(train, suggest, metric="loss", sampler="tpe", trials=50))"""


class TuneyardError(Exception):
    """Something that Tuneyard can explain. The message names the cause and the fix."""


class InputError(TuneyardError):
    """A flag, file or space is wrong. Nothing was started or created."""

    def __init__(self, message: str, flag: str | None = None, syntax: str = "") -> None:
        """`flag` names the flag or hyperparameter to mend, so that a form can mark its box.

        `syntax` says how its value is written on a command line. A form shows only the `message`.
        """
        super().__init__(f"{message} {syntax}" if syntax else message)
        self.message, self.flag = message, flag


class Busy(InputError):
    """Another process has the search folder."""


class SearchFailed(TuneyardError):
    """The search ran and could not finish. Its folder keeps all committed work."""


class TrialsFailed(SearchFailed):
    """The search ended because its trials failed."""


class UnfitNode(TuneyardError):
    """No trial could run on this machine, so the search stops and no trial is blamed."""


class CodeChanged(TuneyardError):
    """A script has been edited, and its scores could not be compared with the earlier ones."""

    SIGN = "has changed since the search began"


@contextmanager
def about_flag(name: str | None) -> Iterator[None]:
    """Lays any `InputError` from inside at this flag, unless it names another."""
    try:
        yield
    except InputError as error:
        error.flag = error.flag or name
        raise


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest valid one, else the first few."""
    names = list(valid)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if close := difflib.get_close_matches(name.casefold(), by_folded):
        # Swapped letters are the likeliest slip, and difflib counts them dearly.
        close.sort(key=lambda candidate: sorted(candidate) != sorted(name.casefold()))
        return f'Did you mean "{by_folded[close[0]]}"?'
    shown = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    return f"Choose from: {shown}." if names else ""
