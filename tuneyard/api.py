"""`search` and `load`: all that Tuneyard does, from Python."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuneyard.models.exported import ExportedModel
    from tuneyard.plan.catalog import SpaceRef
    from tuneyard.store.leaderboard import Results


def search(space: "SpaceRef | None" = None, **flags: Any) -> "Results":
    """Runs a search to its end.

    Args:
        space: A `SearchSpace`, the name of a built-in one, or the path of a space file. It may be
            left out with `resume=`.
        **flags: Any flag or hyperparameter of the command line.

    Raises:
        InputError: Something is wrong with the space, a flag or a file. Nothing was created.
        SearchFailed: The search could not finish. Its folder can be resumed.
    """
    from tuneyard.lifecycle import run

    return run(space, flags)


def load(folder: str | os.PathLike[str]) -> "ExportedModel":
    """The winner of a search, given its folder or its `best/`. Needs no Ray."""
    from tuneyard.models.exported import ExportedModel, open_export
    from tuneyard.s3 import place

    return ExportedModel(open_export(place(folder)))
