"""What a model that writes is judged by besides its loss: its texts' scores, and sample answers."""

from tuneyard.core.evaluation import StoredScores
from tuneyard.decisions.state import SearchState
from tuneyard.store.results import exported_scores

SAMPLES_TITLE = "Sample answers"
SAMPLES_NOTE = "Validation prompts, each with a response from the data and what the model wrote."
_HEADINGS = {
    "prompt": "Prompt",
    "response": "Response",
    "before": "Before tuning",
    "after": "After tuning",
}


def text_scores(state: SearchState, metric: str) -> tuple[str, float, dict[str, float]] | None:
    """The split whose texts were scored, the export's score, and the baselines', best first."""
    export, family = state.export, state.spec.code.family
    if not (export and family and family.writes):
        return None
    split, name = ("test", metric) if export.test else ("val", f"val_{metric}")
    models: dict[str, dict[str, StoredScores]] = {"": exported_scores(state)} | export.baselines
    found = {model: splits.get(split, {}).get(name) for model, splits in models.items()}
    scores = {model: score for model, score in found.items() if score is not None}
    if (ours := scores.pop("", None)) is None:
        return None
    return split, ours, dict(sorted(scores.items(), key=lambda named: -named[1]))


def named_text_scores(state: SearchState) -> dict[str, tuple[float, dict[str, float]]]:
    """The export's and the baselines' scores, under names such as "test chrf" or "val_chrf"."""
    found = {}
    for metric in ("chrf", "exact_match"):
        if scored := text_scores(state, metric):
            found[f"test {metric}" if scored[0] == "test" else f"val_{metric}"] = scored[1:]
    return found


def shown(text: str) -> str:
    """A text without empty lines around it. Its first line keeps any indent."""
    return text.strip("\n").rstrip() or "(blank)"


def samples(state: SearchState) -> list[dict[str, str]]:
    """Each sample's texts, by their headings."""
    if not ((export := state.export) and export.fit and export.fit.get("kind") == "samples"):
        return []
    keys = [key for key in _HEADINGS if key != "before" or "untuned model" in export.baselines]
    return [{_HEADINGS[key]: shown(row[key]) for key in keys} for row in export.fit["rows"]]
