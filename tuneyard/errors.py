"""The errors that users see."""

import difflib
from collections.abc import Iterable


class TuneyardError(Exception):
    """Something that Tuneyard can explain. The message names the cause and the fix."""


class InputError(TuneyardError):
    """A flag, file or space is wrong. Nothing was started or created."""


class SearchFailed(TuneyardError):
    """The search ran and could not finish. Its folder keeps all committed work."""


class TrialsFailed(SearchFailed):
    """The search ended because its trials failed. A `Tuner` still returns their results."""


class UnfitNode(TuneyardError):
    """No trial could run on this machine, so the search stops and no trial is blamed."""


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
