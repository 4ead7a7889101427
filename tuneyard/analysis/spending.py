"""Where a search's time went, and what pruning saved."""

from collections import defaultdict

from tuneyard.analysis.plotting import ACCENT, ALARM, MUTED, SERIES, Chart, bars
from tuneyard.analysis.review import Review
from tuneyard.console.tables import counted, duration
from tuneyard.store.state import SearchState


def epochs_saved(state: SearchState) -> int:
    """What the pruned trials had left to `stop`. With patience, they might have ended sooner."""
    pruned = (trial for trial in state.trials.values() if trial.ending == "pruned")
    return sum(max(0, state.spec.stop - trial.epoch) for trial in pruned)


def pruning(state: SearchState) -> str:
    trials = list(state.trials.values())
    ran, saved = sum(trial.epoch for trial in trials), epochs_saved(state)
    pruned = [trial for trial in trials if trial.ending == "pruned"]
    if not pruned:
        why = "; ASHA pruned no trial" if state.spec.schedule == "asha" else ", with no pruning"
        return f"{counted(ran, 'epoch')} ran{why}."
    start = f"{counted(ran, 'epoch')} ran. ASHA pruned {counted(len(pruned), 'trial')} and saved"
    whole = [trial.epoch for trial in trials if trial.ending in ("stop", "patience", "done")]
    if all(length == state.spec.stop for length in whole):
        return f"{start} {counted(saved, 'epoch')}, {saved / (ran + saved):.0%} of the work."
    usual = sum(whole) / len(whole)
    likely = round(sum(max(0, usual - trial.epoch) for trial in pruned))
    return (
        f"{start} up to {counted(saved, 'epoch')}, or about {likely:,} if they had ended as early "
        "as the others."
    )


def time_spent(review: Review) -> Chart:
    state, timeline, title = review.state, review.timeline, "Where the time went"
    training: dict[str | None, float] = defaultdict(float)
    for trial in state.trials.values():
        training[trial.ending] += trial.seconds
    pruned, broken = training["pruned"], training["diverged"] + training["failed"]
    total = sum(training.values())
    parts = [
        ("training, not pruned" if pruned else "training", total - pruned - broken, ACCENT),
        ("training, pruned", pruned, ACCENT),
        ("training, diverged or failed", broken, ALARM),
        ("starting up, saving", timeline.held - total, MUTED),
        (
            "export" if state.spec.code.kind == "plain" else "export, test, baselines",
            timeline.exporting,
            MUTED,
        ),
        ("confirmation", state.confirming_seconds, SERIES[1]),
    ]
    parts = [part for part in parts if part[1] > 1e-3]
    if not (parts and any(trial.epoch for trial in state.trials.values())):
        return Chart(title, "No epoch has been recorded.")
    names, seconds, colours = map(list, zip(*parts, strict=True))
    texts = [f"{each:.1f} s" if each < 9.95 else duration(each) for each in seconds]
    summed = f" Times are summed over {timeline.most_at_once} workers."
    note = pruning(state) + (summed if timeline.most_at_once > 1 else "")
    return Chart(title, note, bars(names, seconds, texts, colours))
