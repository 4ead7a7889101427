"""The best model for any table: trees, linear models and networks compete, and are blended."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.models.table.learner import learner_kinds
from tuneyard.trainables.auto import AutoTrainable

# Each learner brings its ranges and its first points; `tuneyard spaces auto` lists the ranges.
LEARNERS = learner_kinds()
PARAMS = {"family": tune.choice(list(LEARNERS))}
ONLY_IF = {}
RANKED_POINTS = []
for family, learner in LEARNERS.items():
    PARAMS |= learner.ranges
    for name in learner.ranges:
        families = [other for other in LEARNERS if name in LEARNERS[other].ranges]
        ONLY_IF[name] = {"family": families, **learner.only_if.get(name, {})}
    for rank, point in learner.portfolio.items():
        RANKED_POINTS.append((rank, {"family": family, **point}))
RANKED_POINTS.sort(key=lambda ranked: ranked[0])

SPACE = SearchSpace(
    trainable=AutoTrainable,
    params=PARAMS,  # In a copy, change a range with: PARAMS | {"eta": tune.loguniform(0.01, 0.1)}
    only_if=ONLY_IF,
    default_point=[point for _, point in RANKED_POINTS],
    schedule="asha",
    sampler="bayes",
    trials=200,
    time_budget=300,
    stop=150,
    grace_period=5,
    patience=6,
    ensemble=8,
    gpu=0,
    sample={
        "data": "sample:weather",
        "target": ["temp"],
        "drop": ["dewp"],  # With humid, dewp gives temp by formula.
        "split": "group:date",  # Neighbouring hours are near copies of each other.
    },
)
