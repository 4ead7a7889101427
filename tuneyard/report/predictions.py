"""The exported model's mistakes or residuals, its calibration, and the columns that matter."""

import math

from tuneyard.core.evaluation import Fit
from tuneyard.report import plotting as plot
from tuneyard.report.plotting import ACCENT, INK, MUTED, SOFT, Chart, Trace, axis, escape
from tuneyard.report.review import Review
from tuneyard.report.tables import validation_sets
from tuneyard.report.terminal import counted

_MOST_COLUMNS = 12
_SHADES = [[0, "#ffffff"], [1e-6, "#f1f5fb"], [0.15, "#cddcf1"], [1, ACCENT]]


def prediction_charts(review: Review) -> dict[str, Chart]:
    """Nothing for a user's own code, whose predictions Tuneyard never sees."""
    export = review.state.export
    if review.spec.code.family is None:
        return {}
    fit = export.fit if export and export.fit else {}
    if fit.get("kind") == "samples":  # They are text, which `written.py` has.
        return {}
    pooled = ", all sets together" if validation_sets(review.spec) else ""
    more = {"calibration": _calibration(fit)} if fit.get("calibration") else {}
    more |= {"columns": _columns(fit)} if fit.get("importance") else {}
    if fit.get("kind") == "residuals":
        return {"fit": _residuals(fit, pooled)} | more
    if fit.get("kind") == "confusion":
        listed = len(fit["labels"]) > 6 and fit["mistakes"]
        more |= {"mistakes": _mistakes(fit)} if listed else {}
        return {"fit": _confusion(fit, pooled)} | more
    why = (
        "This folder holds no summary of them." if export else "They are drawn when a search ends."
    )
    return {"fit": Chart("The winner's predictions", why)}


def _confusion(fit: Fit, pooled: str) -> Chart:
    others = fit["classes"] - len(fit["labels"])
    labels = [*fit["labels"], *([f"({others:,} others)"] if others else [])]
    size, wide = len(labels), len(labels) > 8
    across = down = [escape(label, 44 if wide else 24) for label in labels]
    if size * max(map(len, labels)) > (120 if wide else 56):
        # Slanted names are hard to read, so numbers stand for them along the bottom.
        across = [str(at + 1) for at in range(len(fit["labels"]))] + ["…"] * bool(others)
        down = [f"{name}  {at}" for name, at in zip(down, across, strict=True)]
    xaxis = axis("predicted", **plot.named_axis(across, range=[-0.5, size - 0.5], tickangle=0))
    yaxis = axis("true", **plot.named_axis(down))
    cells = _cells(fit, labels, pooled_corner=bool(others))
    height = max(240, min(520, 70 + 44 * size))
    drawn = plot.figure(cells, height, showlegend=False, xaxis=xaxis, yaxis=yaxis)
    total = sum(map(sum, fit["counts"]))
    note = f"The model gets {fit['wrong']:,} of {total:,} validation {fit['unit']} wrong{pooled}. "
    if others:
        note += f"These are the {size - 1} most confused of {fit['classes']:,} classes. "
    return Chart("Confusion matrix", f"{note}Shades are shares of the true class.", drawn, wide)


def _cells(fit: Fit, labels: list[str], pooled_corner: bool) -> list[Trace]:
    """The shades, and the counts over them."""
    counts = [list(row) for row in fit["counts"]]
    shares = [[round(count / (sum(row) or 1), 5) for count in row] for row in counts]
    tips = [
        [
            f"true: {escape(true, 70)}<br>predicted: {escape(predicted, 70)}<br>"
            f"<b>{count:,}</b> {escape(fit['unit'])}, {share:.1%} of that class"
            for predicted, count, share in zip(labels, counts[at], shares[at], strict=True)
        ]
        for at, true in enumerate(labels)
    ]
    if pooled_corner:  # It mixes right and wrong answers, so it says nothing.
        shares[-1][-1], counts[-1][-1], tips[-1][-1] = 0, 0, ""
    shades = {"type": "heatmap", "z": shares, "zmin": 0, "zmax": 1, "colorscale": _SHADES}
    shades |= {"showscale": False, "xgap": 1, "ygap": 1, "hovertext": tips, "hoverinfo": "text"}
    filled = [(y, x) for y, row in enumerate(counts) for x, count in enumerate(row) if count]
    numbers = {
        "mode": "text",
        "x": [x for _, x in filled],
        "y": [y for y, _ in filled],
        "text": [f"{counts[y][x]:,}" for y, x in filled],
        "textfont": {
            "size": 13 if len(labels) <= 6 else 11,
            "color": ["white" if shares[y][x] > 0.7 else INK for y, x in filled],
        },
        "hoverinfo": "skip",
    }
    return [shades, numbers]


def _mistakes(fit: Fit) -> Chart:
    names = [f"{escape(true, 44)}<br>→ {escape(other, 44)}" for true, other, _ in fit["mistakes"]]
    counts = [count for *_, count in fit["mistakes"]]
    drawn = plot.bars(names, counts, [f"{count:,}" for count in counts])
    drawn["layout"]["height"] = 16 + 42 * len(names)
    return Chart("Commonest mistakes", f"True → predicted, in validation {fit['unit']}.", drawn)


def _calibration(fit: Fit) -> Chart:
    points = [(predicted, observed) for predicted, observed, _ in fit["calibration"]]
    rows = [count for *_, count in fit["calibration"]]
    ideal = plot.line([(0, 0), (1, 1)], None, {"color": SOFT, "dash": "dash"}, hoverinfo="skip")
    marker = {"color": ACCENT, "size": [5 + 13 * (n / max(rows)) ** 0.5 for n in rows]}
    tip = "%{customdata:,} rows: %{x:.0%} said, %{y:.0%} true"
    found = plot.dots(points, tip, marker, mode="lines+markers", customdata=rows)
    ends = {"range": [-0.04, 1.04], "tickformat": ".0%"}
    axes = {"xaxis": axis("predicted probability", **ends), "yaxis": axis("share of rows", **ends)}
    positive = fit["labels"][fit.get("positive", 1)]
    note = (
        f"How often a validation row is “{positive}”, by the probability that it was "
        "given. On the dashed line, probabilities can be taken at their word."
    )
    return Chart("Calibration", note, plot.figure([ideal, found], 320, showlegend=False, **axes))


def _columns(fit: Fit) -> Chart:
    shown = fit["importance"][:_MOST_COLUMNS]
    rises = [max(0, rise) for _, rise in shown]
    names, texts = [escape(name, 30) for name, _ in shown], [f"{rise:.2g}" for rise in rises]
    note = (
        "How much the best trial's loss rises on validation rows when one column is shuffled. "
        "Columns that say the same thing hide each other."
    )
    if len(shown) < len(fit["importance"]):
        note += f" The first {len(shown)} of {len(fit['importance'])}."
    return Chart("Which columns matter", note, plot.bars(names, rises, texts))


def _residuals(fit: Fit, pooled: str) -> Chart:
    targets = fit["targets"]
    columns = min(len(targets), 2)
    rows = math.ceil(len(targets) / columns)
    traces: list[Trace] = []
    layout = {}
    for at, target in enumerate(targets):
        suffix = str(at + 1) if at else ""
        points = [*zip(target["predicted"], target["residual"], strict=True)]
        tip = "predicted %{x:.5g}<br>residual %{y:.4g}"
        marker = {"color": ACCENT, "size": 5, "opacity": 0.45}
        traces.append(plot.dots(points, tip, marker, xaxis=f"x{suffix}", yaxis=f"y{suffix}"))
        zero = {"zeroline": True, "zerolinecolor": SOFT, "linecolor": MUTED}
        layout[f"xaxis{suffix}"] = axis(f"predicted {target['name']}")
        layout[f"yaxis{suffix}"] = axis("" if at % columns else "true − predicted", **zero)
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.2, "ygap": 0.35}
    drawn = len(targets[0]["residual"])
    some = f"A random {drawn:,} of " if drawn < fit["rows"] else "All "
    note = f"{some}{counted(fit['rows'], 'validation row')}{pooled}, in the target's units."
    if fit["all_targets"] > len(targets):
        note += f" The first {len(targets)} of {fit['all_targets']} targets."
    figure = plot.figure(traces, max(320, 220 * rows), showlegend=False, grid=grid, **layout)
    return Chart("Residuals", note, figure)
