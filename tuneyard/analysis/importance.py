"""Which hyperparameters mattered, by Optuna's PED-ANOVA.

It asks what sets the best trials apart from the rest. So it needs only their order, which a wild
score or an early pruning does not upset, and it takes milliseconds where a forest takes seconds.
"""

import warnings

from tuneyard.analysis.plotting import Chart, bars, escape
from tuneyard.analysis.review import Review
from tuneyard.params import identity
from tuneyard.spec import SearchSpec
from tuneyard.store.state import Trial

_LEAST_TRIALS, _TRIALS_PER_SETTING, _ROUGH_BELOW = 10, 3, 40
_TITLE = "Importance"


def importance(review: Review) -> Chart:
    spec, ended = review.spec, [trial for trial in review.ranked if trial.ending]
    scored = len(ended)
    # Settings that make training diverge matter most of all, so those trials rank last.
    ended += [trial for trial in review.state.trials.values() if trial.ending == "diverged"]
    varied = [name for name in spec.searched if len({identity(t.config[name]) for t in ended}) > 1]
    needed = max(_LEAST_TRIALS, _TRIALS_PER_SETTING * len(spec.searched))
    if len(spec.searched) < 2:
        return Chart(_TITLE, "Importance is left out: it compares two or more hyperparameters.")
    if scored < needed:
        return Chart(
            _TITLE,
            f"Importance is left out: with {len(spec.searched)} hyperparameters it needs {needed} "
            f"scored trials, and there {'is' if scored == 1 else 'are'} {scored}.",
        )
    if len(varied) < 2:
        return Chart(_TITLE, "Importance is left out: the trials differ in one setting only.")
    # Trials that tie are all among the best or none is, or their order would decide.
    wanted = min(max(5, len(ended) // 10), scored // 3)
    cutoff = spec.cost(ended[wanted - 1].best_score or 0)
    top = sum(spec.cost(trial.best_score or 0) <= cutoff for trial in ended[:scored])
    if top == len(ended):
        return Chart(_TITLE, "Importance is left out: too many trials have the same score.")
    shares = _shares(spec, ended, top, varied)
    rough = " With so few trials, take it as a hint." if scored < _ROUGH_BELOW else ""
    return Chart(
        _TITLE,
        f"What sets the best {top:,} of {len(ended):,} trials apart, by PED-ANOVA.{rough}",
        bars(
            [escape(name, 28) for name in shares],
            list(shares.values()),
            [f"{share:.0%}" for share in shares.values()],
        ),
    )


def _shares(spec: SearchSpec, trials: list[Trial], top: int, names: list[str]) -> dict[str, float]:
    """`trials` come best first. The shares add up to 1, and the largest comes first."""
    import optuna

    from tuneyard.engine.tpe import coordinate, distribution

    within = {name: distribution(spec.params[name]) for name in names}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    study.add_trials(
        optuna.trial.create_trial(
            value=float(rank >= top),
            params={n: coordinate(spec.params[n], within[n], trial.config[n]) for n in names},
            distributions=within,
        )
        for rank, trial in enumerate(trials)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(
            target_quantile=(top - 0.5) / len(trials)
        )
        return optuna.importance.get_param_importances(study, evaluator=evaluator, params=names)
