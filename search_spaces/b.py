"""Classification with a wide Keras MLP, under ASHA. Sample: whether it is raining."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.keras import KerasTrainable

SPACE = SearchSpace(
    trainable=KerasTrainable,
    params={
        "layers": tune.choice([[128, 128], [256, 256], [512, 512]]),
        "batch_size": tune.choice([256, 512]),
        "lr": tune.loguniform(1e-4, 1e-2),
        "optimizer": "Adam",
    },
    default_point={"layers": [512, 512], "batch_size": 256, "lr": 3e-4},
    schedule="asha",
    sampler="bayes",
    trials=16,
    stop=500,
    grace_period=8,
    patience=20,
    task="classification",
    sample={
        "data": "sample:weather",
        "target": ["raining"],
        "drop": ["precip"],
        "split": "group:date",  # Neighbouring hours are near copies of each other.
    },
)
