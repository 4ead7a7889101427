"""`tuneyard.hyperparameter_search`: a search of any Hugging Face `Trainer`."""

from collections.abc import Callable
from typing import Any

from tuneyard.core.extras import require


def hyperparameter_search(
    trainer: Any,
    hp_space: Any = None,
    compute_objective: Callable[[dict[str, float]], Any] | None = None,
    n_trials: int = 20,
    direction: str | list[str] | None = None,
    backend: str | None = None,
    hp_name: Callable[[Any], str] | None = None,
    **flags: Any,
) -> Any:
    """Takes the place of `trainer.hyperparameter_search`. docs/trainer.md says how each is read.

    Args:
        **flags: The backend's arguments, and any of Tuneyard's search flags, such as `output=`.

    Returns:
        The `BestRun`, with the search's `Results` as its `run_summary`. For a list of directions,
        those of the Pareto front. None after a dry run.
    """
    require("text", "hyperparameter_search", only=["torch", "transformers", "datasets"])
    from tuneyard.launch.trainer.entry import search_trainer

    return search_trainer(
        trainer, hp_space, compute_objective, n_trials, direction, backend, hp_name, flags
    )
