"""Where the winner goes wrong: a confusion matrix, or residuals."""

import math

from tuneyard.analysis.plotting import (
    ACCENT,
    INK,
    MUTED,
    SOFT,
    Chart,
    Trace,
    axis,
    bars,
    escape,
    figure,
    rows_axis,
)
from tuneyard.analysis.review import Review
from tuneyard.analysis.scores import validation_sets
from tuneyard.console.tables import counted
from tuneyard.hooks import Fit

_SHADES = [[0, "#ffffff"], [1e-6, "#f1f5fb"], [0.15, "#cddcf1"], [1, ACCENT]]


def prediction_charts(review: Review) -> dict[str, Chart]:
    """Nothing for a plain Trainable, whose predictions Tuneyard never sees."""
    export = review.state.export
    if review.spec.code.kind == "plain":
        return {}
    fit = export.fit if export and export.fit else {}
    pooled = ", all sets together" if validation_sets(review) else ""
    if fit.get("kind") == "residuals":
        return {"fit": _residuals(fit, pooled)}
    if fit.get("kind") == "confusion":
        listed = len(fit["labels"]) > 6 and fit["mistakes"]
        return {"fit": _confusion(fit, pooled)} | ({"mistakes": _mistakes(fit)} if listed else {})
    why = (
        "This folder holds no summary of them." if export else "They are drawn when a search ends."
    )
    return {"fit": Chart("The winner's predictions", why)}


def _confusion(fit: Fit, pooled: str) -> Chart:
    counts, unit, others = fit["counts"], fit["unit"], fit["classes"] - len(fit["labels"])
    full = [*fit["labels"], *([f"({others:,} others)"] if others else [])]
    size, cells = (
        len(full),
        [(row, column) for row in range(len(full)) for column in range(len(full))],
    )
    shares = [[count / (sum(row) or 1) for count in row] for row in counts]
    texts = [[f"{count:,}" if count else "" for count in row] for row in counts]
    tips = [
        [
            f"true: {escape(true, 70)}<br>predicted: {escape(predicted, 70)}<br>"
            f"<b>{count:,}</b> {unit}, {escape(f'{share:.1%}')} of that class"
            for predicted, count, share in zip(full, counts[at], shares[at], strict=True)
        ]
        for at, true in enumerate(full)
    ]
    if others:  # That corner mixes right and wrong answers, so it says nothing.
        shares[-1][-1], texts[-1][-1], tips[-1][-1] = 0, "", ""
    heat = {
        "type": "heatmap",
        "z": [[round(share, 5) for share in row] for row in shares],
        "zmin": 0,
        "zmax": 1,
        "colorscale": _SHADES,
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
        "hovertext": tips,
        "hoverinfo": "text",
    }
    cells = [(row, column) for row, column in cells if texts[row][column]]
    numbers = {
        "type": "scatter",
        "mode": "text",
        "x": [column for _, column in cells],
        "y": [row for row, _ in cells],
        "text": [texts[row][column] for row, column in cells],
        "textfont": {
            "size": 13 if size <= 6 else 10,
            "color": ["white" if shares[row][column] > 0.6 else INK for row, column in cells],
        },
        "hoverinfo": "skip",
    }
    names = [escape(label, 26) for label in full]
    across = names
    upright = size * max(min(len(label), 26) for label in full) <= 56
    if not upright:  # Numbers stand for the names along the bottom.
        across = [str(at + 1) for at in range(len(fit["labels"]))] + ["…"] * bool(others)
        names = [f"{name}  {at}" for name, at in zip(names, across, strict=True)]
    font = {"tickfont": {"color": INK, "size": 12 if size <= 10 else 10.5}}
    xaxis = rows_axis(across) | font | {"range": [-0.5, size - 0.5], "tickangle": 0}
    layout = {"xaxis": axis("predicted", **xaxis), "yaxis": axis("true", **rows_axis(names) | font)}
    total = sum(map(sum, counts))
    note = f"The winner gets {fit['wrong']:,} of {total:,} validation {unit} wrong{pooled}. "
    note += (
        f"These are the {len(fit['labels'])} most confused of {fit['classes']:,} classes."
        if others
        else "Shades are shares of the true class."
    )
    height = max(240, min(460, 70 + 44 * size))
    return Chart(
        "Confusion matrix", note, figure([heat, numbers], height, showlegend=False, **layout)
    )


def _mistakes(fit: Fit) -> Chart:
    names = [f"{escape(true, 44)}<br>→ {escape(other, 44)}" for true, other, _ in fit["mistakes"]]
    counts = [count for *_, count in fit["mistakes"]]
    drawn = bars(names, counts, [f"{count:,}" for count in counts])
    drawn["layout"]["height"] = 16 + 42 * len(names)
    return Chart("Commonest mistakes", f"True → predicted, in validation {fit['unit']}.", drawn)


def _residuals(fit: Fit, pooled: str) -> Chart:
    targets = fit["targets"]
    columns = min(len(targets), 2)
    rows = math.ceil(len(targets) / columns)
    traces: list[Trace] = []
    layout = {}
    for at, target in enumerate(targets, 1):
        suffix = str(at) if at > 1 else ""
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": target["predicted"],
                "y": target["residual"],
                "xaxis": f"x{suffix}",
                "yaxis": f"y{suffix}",
                "marker": {"color": ACCENT, "size": 5, "opacity": 0.45},
                "hovertemplate": "predicted %{x:.5g}<br>residual %{y:.4g}<extra></extra>",
            }
        )
        zero = {"zeroline": True, "zerolinecolor": SOFT, "linecolor": MUTED}
        layout[f"xaxis{suffix}"] = axis(f"predicted {target['name']}")
        layout[f"yaxis{suffix}"] = axis(
            "true − predicted" if (at - 1) % columns == 0 else "", **zero
        )
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.2, "ygap": 0.35}
    drawn = len(targets[0]["residual"])
    some = f"A random {drawn:,} of " if drawn < fit["rows"] else "All "
    note = f"{some}{counted(fit['rows'], 'validation row')}{pooled}, in the target's units."
    if fit["all_targets"] > len(targets):
        note += f" The first {len(targets)} of {fit['all_targets']} targets."
    height = 320 if rows == 1 else 220 * rows
    return Chart(
        "The winner's residuals",
        note,
        figure(traces, height, showlegend=False, grid=grid, **layout),
    )
