"""Every plot of a search. The report and the app both draw these."""

from tuneyard.analysis.curves import best_over_time, learning_curves
from tuneyard.analysis.importance import importance
from tuneyard.analysis.intervals import finalist_intervals
from tuneyard.analysis.parallel import parallel_coordinates
from tuneyard.analysis.plotting import Chart
from tuneyard.analysis.predictions import prediction_charts
from tuneyard.analysis.review import Review
from tuneyard.analysis.spending import time_spent


def charts(review: Review) -> dict[str, Chart]:
    """By name, in the order of the page. `finalists`, `fit` and `mistakes` may be absent."""
    confirmation = review.confirmation
    return {
        **({"finalists": finalist_intervals(review, confirmation)} if confirmation else {}),
        "curves": learning_curves(review),
        "progress": best_over_time(review),
        "parallel": parallel_coordinates(review),
        "importance": importance(review),
        "time": time_spent(review),
        **prediction_charts(review),
    }
