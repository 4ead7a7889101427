"""Which hyperparameters mattered, by Optuna's fANOVA.

It is given the trials' ranks, which one wild score cannot upset. Optuna's PED-ANOVA needs no
forest, but after TPE it gives nothing to a decisive category, since most trials then share it.
"""

import bisect
import importlib
import math

from tuneyard.analysis.plotting import Chart, bars, escape
from tuneyard.analysis.review import Review
from tuneyard.params import identity
from tuneyard.spec import SearchSpec
from tuneyard.store.state import SearchState, Trial

_LEAST_TRIALS, _TRIALS_PER_SETTING, _ROUGH_BELOW = 10, 3, 40
_TITLE = "Importance"


def preload(state: SearchState) -> None:
    """Imports scikit-learn for fANOVA, which takes a second, if there are trials enough for it."""
    if len(state.trials) >= _LEAST_TRIALS:
        importlib.import_module("optuna.importance")


def importance(review: Review) -> Chart:
    spec, ended = review.spec, [trial for trial in review.ranked if trial.ending]
    scored, costs = len(ended), [spec.cost(trial.best_score or 0) for trial in ended]
    # Settings that make training diverge matter most of all, so those trials rank last.
    ended += [trial for trial in review.state.trials.values() if trial.ending == "diverged"]
    costs += [math.inf] * (len(ended) - scored)
    varied = [name for name in spec.searched if len({identity(t.config[name]) for t in ended}) > 1]
    needed = max(_LEAST_TRIALS, _TRIALS_PER_SETTING * len(spec.searched))
    if len(spec.searched) < 2:
        return _left_out("it compares two or more hyperparameters")
    if scored < needed:
        return _left_out(
            f"with {len(spec.searched)} hyperparameters it needs {needed} scored trials, and "
            f"there {'is' if scored == 1 else 'are'} {scored}"
        )
    if len(varied) < 2:
        return _left_out("the trials differ in one setting only")
    if costs[0] == costs[-1]:
        return _left_out("every trial has the same score")
    # Trials that tie share a rank, or their order would count.
    ranks = [(bisect.bisect_left(costs, c) + bisect.bisect_right(costs, c)) / 2 for c in costs]
    shares = _shares(spec, ended, ranks, varied)
    rough = " With so few, it is only a hint." if scored < _ROUGH_BELOW else ""
    return Chart(
        _TITLE,
        f"Each setting's share in explaining how the {len(ended):,} trials rank (fANOVA).{rough}",
        bars(
            [escape(name, 28) for name in shares],
            list(shares.values()),
            [f"{share:.0%}" for share in shares.values()],
        ),
    )


def _left_out(reason: str) -> Chart:
    return Chart(_TITLE, f"Importance is left out: {reason}.")


def _shares(
    spec: SearchSpec, trials: list[Trial], ranks: list[float], names: list[str]
) -> dict[str, float]:
    """They add up to 1, and the largest comes first."""
    import optuna

    from tuneyard.engine.tpe import coordinate, distribution

    within = {name: distribution(spec.params[name]) for name in names}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    study.add_trials(
        optuna.trial.create_trial(
            value=rank,
            params={n: coordinate(spec.params[n], within[n], trial.config[n]) for n in names},
            distributions=within,
        )
        for rank, trial in zip(ranks, trials, strict=True)
    )
    # Its time grows with the leaves, which by default grow with the trials.
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=16, max_depth=5, seed=0)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
    return {name: float(share) for name, share in shares.items()}
