"""The text grid in `Trainer.hyperparameter_search`. With `fast`, its speed options are on."""

import sys

import datasets
import optuna
import torch
import transformers

MODEL, RATES = "sentence-transformers/all-MiniLM-L6-v2", [5e-5, 1e-4, 2e-4, 4e-4]

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
splits = {name: datasets.Dataset.from_csv(f"{name}.csv") for name in ("train", "val")}
labels = sorted(set(splits["train"]["category"]))


def encode(rows):
    numbers = [labels.index(name) for name in rows["category"]]
    return {**tokenizer(rows["text"], truncation=True), "labels": numbers}


def new_model(trial=None):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained(MODEL, num_labels=len(labels))


def accuracy(scored):
    return {"accuracy": (scored.predictions.argmax(-1) == scored.label_ids).mean()}


speed = {}
if sys.argv[1:] == ["fast"]:
    # Without the instructions, bf16 is emulated and far slower.
    speed = {"train_sampling_strategy": "group_by_length"}
    speed |= {"bf16": torch.cpu._is_avx512_bf16_supported(), "use_cpu": True}
trainer = transformers.Trainer(
    model_init=new_model,
    args=transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=32,
        num_train_epochs=2,
        eval_strategy="epoch",
        **speed,
    ),
    train_dataset=splits["train"].map(encode, batched=True),
    eval_dataset=splits["val"].map(encode, batched=True),
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
best = trainer.hyperparameter_search(
    hp_space=lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", RATES)},
    compute_objective=lambda metrics: metrics["eval_accuracy"],
    n_trials=len(RATES),
    direction="maximize",
    backend="optuna",
    sampler=optuna.samplers.GridSampler({"learning_rate": RATES}),
)
print("score", best.objective)
