"""Fine-tunes a transformer to give a sentence or a pair a class or a number."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.transformer import TransformerTrainable

SPACE = SearchSpace(
    trainable=TransformerTrainable,
    params={
        # lr is searched too, over a range that suits the model's size.
        "batch_size": tune.choice([16, 32]),
        "warmup": 0.1,  # If it were searched, ASHA would keep the short ones, which end no better.
        "weight_decay": tune.choice([0, 0.01, 0.1]),
    },
    default_point={"batch_size": 32, "warmup": 0.1, "weight_decay": 0.01},
    schedule="asha",
    sampler="bayes",
    trials=16,
    stop=6,
    grace_period=2,
    sample={
        "data": "sample:sentiment",
        "first_sequence": "text",
        "label": "label",
        # A first look, which two cores finish in about five minutes.
        "trials": 4,
        "stop": 4,
        "grace_period": 1,
    },
)
