"""A Ray Tune script with `tuneyard.Tuner` in the place of `tune.Tuner`. Run it again to resume.

python examples/torch_tuner.py
"""

from pathlib import Path

from digits_torch import Classifier
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch_function import train

from tuneyard import Tuner

folder = Path("results/digits").resolve()
if Tuner.can_restore(folder):
    tuner = Tuner.restore(folder, train)
else:
    tuner = Tuner(
        train,
        param_space={"lr": tune.loguniform(1e-3, 0.3), "width": tune.choice([32, 64, 128])},
        tune_config=tune.TuneConfig(
            metric="val_loss", mode="min", num_samples=8, scheduler=ASHAScheduler(max_t=16)
        ),
        run_config=tune.RunConfig(name=folder.name, storage_path=str(folder.parent)),
    )

best = tuner.fit().get_best_result()
model = Classifier(**best.config)
with best.checkpoint.as_directory() as saved:
    model.load(saved)
print(f"Loaded epoch {model.epoch} of {best.config}")
