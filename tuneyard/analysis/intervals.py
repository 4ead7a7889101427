"""A confirmation's finalists, side by side."""

from tuneyard.analysis.confirmation import LEVEL, Confirmation
from tuneyard.analysis.plotting import (
    ACCENT,
    LEADER,
    MUTED,
    SOFT,
    Chart,
    Trace,
    axis,
    figure,
    rows_axis,
)
from tuneyard.analysis.review import Review


def finalist_intervals(review: Review, confirmation: Confirmation) -> Chart:
    finalists, title = confirmation.finalists, "Finalists on fresh seeds"
    if not any(finalist.scores for finalist in finalists):
        return Chart(title, "No repeat has a score.")
    rows = list(range(len(finalists)))
    searched: Trace = {
        "name": "in the search",
        "x": [review.state.trials[finalist.trial].best_score for finalist in finalists],
        "y": [row - 0.25 for row in rows],
        "marker": {"color": SOFT, "size": 7, "symbol": "diamond-open"},
        "hovertemplate": "In the search: %{x:.4g}<extra></extra>",
    }
    repeats: Trace = {
        "name": "one fresh seed",
        "x": [score for finalist in finalists for score in finalist.scores],
        "y": [row - 0.25 for row in rows for _ in finalists[row].scores],
        "marker": {"color": MUTED, "size": 6},
        "hovertemplate": "One seed: %{x:.4g}<extra></extra>",
    }
    means: list[Trace] = []
    for row, finalist in enumerate(finalists):
        if finalist.mean is None:
            continue
        colour = LEADER if finalist is confirmation.leader else ACCENT
        low, high = finalist.interval or (finalist.mean, finalist.mean)
        spread = {"array": [high - finalist.mean], "arrayminus": [finalist.mean - low]}
        means.append(
            {
                "name": f"mean and {LEVEL:.0%} interval" if confirmation.complete else "mean",
                "showlegend": not means,
                "x": [finalist.mean],
                "y": [row],
                "marker": {"color": colour, "size": 10},
                "error_x": spread | {"color": colour, "thickness": 2, "width": 0},
                "hovertemplate": "Mean: %{x:.4g}<extra></extra>",
            }
        )
    names = [f"trial {f.trial}{' (default)' if f.is_default else ''}" for f in finalists]
    better = "lower" if review.spec.mode == "min" else "higher"
    drawn = figure(
        [trace | {"type": "scatter", "mode": "markers"} for trace in (*means, repeats, searched)],
        90 + 40 * len(finalists),
        xaxis=axis(review.spec.metric),
        yaxis=rows_axis(names),
    )
    return Chart(
        title,
        f"Each setting retrained and scored on validation data; {better} is better.",
        drawn,
        wide=True,
    )
