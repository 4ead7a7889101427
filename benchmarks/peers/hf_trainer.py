"""The text grid in `Trainer.hyperparameter_search`.

With `fast`, its speed options for a CPU are on. With `gpu`, it trains in bf16 on the card.
"""

import argparse
import statistics
import time

import datasets
import optuna
import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

parser = argparse.ArgumentParser()
parser.add_argument("mode", nargs="?", choices=["fast", "gpu"])
parser.add_argument("--model", default=MODEL)
parser.add_argument("--rates", type=float, nargs="+", default=[5e-5, 1e-4, 2e-4, 4e-4])
parser.add_argument("--epochs", type=int, default=2)
given = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
splits = {name: datasets.Dataset.from_csv(f"{name}.csv") for name in ("train", "val")}
labels = sorted(set(splits["train"]["category"]))


def encode(rows):
    numbers = [labels.index(name) for name in rows["category"]]
    return {**tokenizer(rows["text"], truncation=True), "labels": numbers}


def new_model(trial=None):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(given.model, num_labels=len(labels))


def accuracy(scored):
    return {"accuracy": (scored.predictions.argmax(-1) == scored.label_ids).mean()}


class EpochClock(transformers.TrainerCallback):
    """Times each epoch with its validation."""

    seconds = []

    def on_epoch_begin(self, *_, **__):
        self.began = time.monotonic()

    def on_evaluate(self, *_, **__):
        self.seconds.append(time.monotonic() - self.began)


speed = {}
if given.mode == "gpu":
    # It scores in batches as large as Tuneyard's, and no checkpoint counts as an epoch's time.
    speed = {"bf16": True, "per_device_eval_batch_size": 64, "save_strategy": "no"}
    speed |= {"use_cpu": not torch.cuda.is_available()}
elif given.mode == "fast":
    # Without the instructions, bf16 is emulated and far slower.
    speed = {"train_sampling_strategy": "group_by_length"}
    speed |= {"bf16": torch.cpu._is_avx512_bf16_supported(), "use_cpu": True}
trainer = transformers.Trainer(
    model_init=new_model,
    args=transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=32,
        num_train_epochs=given.epochs,
        eval_strategy="epoch",
        **speed,
    ),
    train_dataset=splits["train"].map(encode, batched=True),
    eval_dataset=splits["val"].map(encode, batched=True),
    processing_class=tokenizer,
    compute_metrics=accuracy,
    callbacks=[EpochClock],
)
best = trainer.hyperparameter_search(
    hp_space=lambda trial: {
        "learning_rate": trial.suggest_categorical("learning_rate", given.rates)
    },
    compute_objective=lambda metrics: metrics["eval_accuracy"],
    n_trials=len(given.rates),
    direction="maximize",
    backend="optuna",
    sampler=optuna.samplers.GridSampler({"learning_rate": given.rates}),
    pruner=optuna.pruners.NopPruner(),  # The default would cut trials short from the sixth on.
)
print("epoch", statistics.mean(EpochClock.seconds))
print("score", best.objective)
