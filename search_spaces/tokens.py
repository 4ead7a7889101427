"""Fine-tunes a transformer to give each word a tag. Needs --data, as CoNLL or JSONL."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.transformer import TaggerTrainable

SPACE = SearchSpace(
    trainable=TaggerTrainable,
    params={
        # lr is searched too, over a range that suits the model's size.
        "batch_size": tune.choice([16, 32]),
        "warmup": tune.quniform(0, 0.2, 0.05),
        "weight_decay": tune.choice([0, 0.01, 0.1]),
    },
    default_point={"batch_size": 16, "warmup": 0.1, "weight_decay": 0.01},
    schedule="asha",
    sampler="bayes",
    trials=16,
    stop=9,
    grace_period=3,  # Entity F1 says little before then.
)
