"""The `confirm` command."""

from typing import Any

from tuneyard.cli.words import named_folder
from tuneyard.flags import Flags, checked, flag
from tuneyard.store.finalists import SEEDS, TOP


class ConfirmFlags(Flags):
    top: int | None = flag(
        None, f"How many of the best trials to retrain. Default: as last time, else {TOP}.", gt=0
    )
    seeds: int | None = flag(
        None, f"Fresh seeds for each. Default: as last time, else {SEEDS}.", ge=2
    )
    # The rest mean what they mean for --resume, which checks them.
    cpu: str | None = flag(None, "CPUs per repeat. This and the rest default to the search's own.")
    gpu: str | None = flag(None, "GPUs per repeat.")
    concurrency: str | None = flag(None, "Repeats at once.")
    address: str | None = flag(None, "An existing Ray cluster.")
    mlflow: str | None = flag(None, "A tracking URI, or off.")
    dashboard: bool = flag(False, "Serve Ray's dashboard.")
    data: str | None = flag(None, "Where the training file is now, if it has moved.")
    val: str | None = flag(None, "The same for the validation files.")
    test: str | None = flag(None, "The same for the test file.")


def confirm(*words: str, **flags: Any) -> None:
    """Retrain the best trials and the default point on fresh seeds, and say which really wins.

    The setting with the best mean on the validation rows becomes best/. After a kill, or with a
    larger --top or --seeds, run it again: only the missing repeats are trained.
    """
    given, folder = checked(ConfirmFlags, flags), named_folder(words)

    from tuneyard import lifecycle

    others = given.model_dump(exclude={"top", "seeds"}, exclude_unset=True)
    lifecycle.confirm(folder, given.top, given.seeds, others)
