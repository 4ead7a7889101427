"""How a search can go on: resumed, with higher limits, or over more values."""

import math

from tuneyard.analysis.review import Review
from tuneyard.app.searches import Search
from tuneyard.engine.sampling import planned_trials
from tuneyard.params import Choice, is_number


def resume(search: Search) -> list[str]:
    return ["sagemaker"] * search.in_a_job + ["--resume", search.word]


def extend(search: Search) -> list[str]:
    return ["sagemaker"] * search.on_sagemaker + ["--resume", search.word]


def limits(review: Review) -> dict[str, tuple[int, int]]:
    """The limits that can be raised, each as it is and as the form proposes it."""
    spec, found = review.spec, {}
    if spec.trials:
        begun = len(review.state.trials)
        found["trials"] = (spec.trials, max(spec.trials, 2 * begun))
    # A transformer's learning rate has decayed to zero by the last epoch.
    if spec.code.kind != "transformer" and spec.checkpoint_at_end:
        exhausted = planned_trials(spec) < (spec.trials or math.inf)
        found["stop"] = (spec.stop, 2 * spec.stop if exhausted else spec.stop)
    if spec.time_budget:
        budget = math.ceil(spec.time_budget)
        found["time_budget"] = (budget, max(budget, math.ceil(2 * review.state.seconds)))
    return found


def listed_values(review: Review) -> dict[str, str]:
    """A grid grows by more values. These are the present ones, as a flag lists them."""
    spec = review.spec

    def spelled(value: object) -> str | None:
        if isinstance(value, list):
            return str(value).replace(" ", "")
        return repr(value) if is_number(value) or isinstance(value, str) else None

    found = {
        name: [spelled(value) for value in domain.values]
        for name, domain in spec.params.items()
        if spec.sampler == "grid" and isinstance(domain, Choice) and name in spec.searched
    }
    return {name: ", ".join(map(str, values)) for name, values in found.items() if all(values)}
