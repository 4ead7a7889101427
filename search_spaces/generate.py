"""Fine-tunes a model to write responses. Needs --data, with prompts and responses or with chats."""

from ray import tune

from tuneyard import SearchSpace
from tuneyard.trainables.transformer import WriterTrainable

SPACE = SearchSpace(
    trainable=WriterTrainable,
    params={
        # lr is searched too, over a range that suits the model's size.
        "lora": tune.choice([8, 16, 32]),
        "lora_alpha": tune.choice([16, 32, 64]),
        "batch_size": tune.choice([8, 16]),
    },
    default_point={"lora": 16, "lora_alpha": 32, "batch_size": 8},
    schedule="asha",
    sampler="bayes",
    trials=8,
    stop=2,
)
