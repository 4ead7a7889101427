"""A PyTorch training function in a space file.

python tune_main.py examples/torch_function.py
python tune_main.py examples/torch_function.py --schedule pbt
"""

import tempfile

from digits_torch import Classifier
from ray import tune

from tuneyard import SearchSpace


def train(config: dict) -> None:
    model = Classifier(config["lr"], config["width"])
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            model.load(folder)
    while True:  # The search ends the trial, after `stop` epochs at most.
        metrics = model.train_epoch()
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder)
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


SPACE = SearchSpace(
    trainable=train,
    params={"lr": tune.loguniform(1e-3, 0.3), "width": tune.choice([32, 64, 128])},
    metric="val_loss",
    schedule="asha",
    trials=12,
    stop=18,
)
