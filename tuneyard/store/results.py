"""A search's results, as users and their programs read them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuneyard.core.domains import flatten
from tuneyard.core.evaluation import LEVEL, StoredScores
from tuneyard.core.s3 import Place
from tuneyard.decisions.records import PICKLE, RETURNED
from tuneyard.decisions.selection import finalists
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import describe
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.folder import SearchFolder

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Best:
    """The winning trial at its best epoch."""

    trial: int
    epoch: float
    """A fraction, if `--eval_every` scored it inside an epoch."""
    config: dict[str, Any]
    metrics: dict[str, float | None]
    test: StoredScores | None
    repeat: int | None = None
    """Set if a confirmation chose it. The epoch and scores are then those of this repeat."""


ACTIVE = ("running", "waiting")
"""The states of a search that a process is running."""


def search_status(state: SearchState, running: bool) -> str:
    if state.ended:
        return "failed" if state.ended.error else "finished"
    return ("waiting" if state.waiting else "running") if running else "interrupted"


def population(state: SearchState) -> list[Trial]:
    """The trials that count towards `trials`. Under PBT, a copy takes another's place."""
    return [trial for trial in state.trials.values() if not trial.replaced_by]


def data_name(spec: SearchSpec) -> str:
    """The last part of the data's path. Empty if the user's own code reads the data."""
    return Path(spec.data.get("dataset_name") or spec.data.get("data") or "").name


def exported_score(state: SearchState) -> float | None:
    """The score of `best/` on the validation rows, or else of the best trial so far."""
    if blend := state.ensemble:
        return blend.metrics.get(state.spec.metric)
    return state.winner.best_score if state.winner else None


def trial_status(state: SearchState, trial: Trial, running: bool) -> str:
    if trial.stopped:
        return "stopped"
    if trial.ending is None:
        active = search_status(state, running) == "running" and trial.run == len(state.runs)
        return "running" if active and trial.key not in state.waiting_trials else "pending"
    return trial.ending if trial.ending in ("pruned", "diverged", "failed") else "finished"


def best(state: SearchState) -> Best | None:
    if (winner := state.winner) is None:
        return None
    val, test = (state.export.val, state.export.test) if state.export else (None, None)
    metrics, epoch = dict(val or {}) | winner.best_metrics, state.spec.true_epoch(winner.best_epoch)
    return Best(winner.number, epoch, winner.config, metrics, test, winner.repeat)


def exported_scores(state: SearchState) -> dict[str, StoredScores]:
    """Those of the ensemble, or else of the winner, under `val` and `test` as a baseline's are."""
    scored = state.ensemble or best(state)
    return {"val": scored.metrics, "test": scored.test or {}} if scored else {}


def standings(state: SearchState) -> list[Trial]:
    """Every trial: those that can win by rank, then the others."""
    return state.ranked() + [trial for trial in state.trials.values() if not trial.can_win]


def _confirmation_json(state: SearchState) -> dict[str, Any] | None:
    if state.shortlist is None:
        return None
    gain = state.concluded.gain if state.concluded else None
    return {
        "complete": state.concluded is not None,
        "level": LEVEL,
        "seeds": state.shortlist.seeds,
        "finalists": [finalist.model_dump(mode="json") for finalist in finalists(state)],
        "gain": gain.model_dump(mode="json") if gain else None,
    }


def status_json(folder: SearchFolder) -> dict[str, Any]:
    running = folder.is_running()
    state = folder.read_state()
    winner, pbt = best(state), state.spec.pbt
    return {
        "state": search_status(state, running),
        "space": state.spec.space,
        "owner": state.spec.owner,
        "metric": state.spec.metric,
        "mode": state.spec.mode,
        "data": {"train_rows": None, "val_rows": None, "test_rows": None} | state.spec.rows,
        "best": asdict(winner) if winner else None,
        "objectives": state.spec.objectives,
        "constraints": state.spec.constraint,
        "pareto": [one.number for one in state.front()] if state.spec.further_objectives else None,
        "goal_met": state.goal_met,
        "ensemble": blend.model_dump() if (blend := state.ensemble) else None,
        "baselines": state.exported.baselines if state.exported else {},
        "intervals": state.export.intervals if state.export else {},
        "leads": state.export.leads if state.export else {},
        "new_entities": state.export.new_entities if state.export else None,
        "warnings": state.spec.warnings,
        "steering": [describe(line, state.spec) for line in state.steering],
        "confirmation": _confirmation_json(state),
        "error": state.ended.error if state.ended else None,
        "trials": [
            {
                "trial": trial.number,
                "state": trial_status(state, trial, running),
                "config": trial.config,
                "history": [*map(state.spec.shown_row, trial.history)],
                "error": trial.error,
                **({"parent": trial.parent, "inherited": trial.inherited} if pbt else {}),
            }
            for trial in state.trials.values()
        ],
    }


def _texts(trial: Trial) -> dict[str, str]:
    """Those of its ranked epoch, and those that it returned."""
    reports = (trial.reports.get(at, {}) for at in (trial.best_epoch or trial.epoch, RETURNED))
    found = {name: one for report in reports for name, one in flatten(report).items()}
    ours = ("trial", "state", "epochs", "best_epoch")
    texts = {name: one for name, one in found.items() if isinstance(one, str)}
    return {name: text for name, text in texts.items() if name not in ours and PICKLE not in name}


class Results:
    """What `tuneyard.search` returns."""

    def __init__(self, folder: Place, state: SearchState) -> None:
        self.folder = folder if isinstance(folder, Path) else str(folder)
        self.best = best(state)
        self._state = state

    def dataframe(self) -> "pd.DataFrame":
        """One row per trial, best first: its settings, and what it reported at its ranked epoch."""
        import pandas as pd

        return pd.DataFrame(
            {
                "trial": trial.number,
                "state": trial_status(self._state, trial, running=False),
                "epochs": self._state.spec.true_epoch(trial.epoch),
                "best_epoch": self._state.spec.true_epoch(trial.best_epoch),
                **{f"config/{name}": value for name, value in trial.config.items()},
                **_texts(trial),
                **trial.best_metrics,
                **{f"user_attrs/{name}": value for name, value in trial.attributes.items()},
            }
            for trial in standings(self._state)
        )

    def importance(self) -> "pd.DataFrame":
        """By how much the best trial's validation loss rises when each column is shuffled."""
        import pandas as pd

        export = self._state.export
        if not (rises := export and export.fit and export.fit.get("importance")):
            raise InputError(
                "Importance is measured at the end of a search of a table with 2 to 200 input "
                "columns. For others, use sklearn.inspection.permutation_importance."
            )
        return pd.DataFrame(rises, columns=["column", "importance"])

    def _repr_html_(self) -> str:
        """For notebooks: the best trials, with their scores and the settings that differ."""
        spec, trials = self._state.spec, self.dataframe()
        settings = [f"config/{name}" for name in spec.searched]
        shown = trials.head(10).filter(["trial", "state", *spec.objectives, *settings])
        table = shown.dropna(axis=1, how="all").to_html(index=False, na_rep="", border=0)
        title = f"The best {len(shown)} of {len(trials)} trials"
        # Without these classes, a text between two dollar signs would be drawn as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{title}</p>{table}</div>'

    def __repr__(self) -> str:
        return f"Results(folder={str(self.folder)!r}, best={self.best!r})"
