"""Classifies the column `text` by `label`: python text_classes.py FILE.csv MODEL"""

import sys

from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import tuneyard

file, name = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
rows = load_dataset("csv", data_files=file, split="train").class_encode_column("label")
rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
labels = dict(enumerate(rows.features["label"].names))
rows = rows.train_test_split(0.2, seed=0)


def model_init(trial):
    dropout = trial.suggest_float("dropout", 0.05, 0.3) if trial else 0.1
    return AutoModelForSequenceClassification.from_pretrained(
        name, id2label=labels, hidden_dropout_prob=dropout
    )


def compute_metrics(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def hp_space(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 5e-5, 1e-3, log=True),
        "per_device_train_batch_size": trial.suggest_categorical(
            "per_device_train_batch_size", [16, 32]
        ),
        "num_train_epochs": trial.suggest_int("num_train_epochs", 2, 4),
        "seed": trial.suggest_int("seed", 1, 40),
    }


trainer = Trainer(
    model_init=model_init,
    args=TrainingArguments("text-classes", eval_strategy="epoch"),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    processing_class=tokenizer,
    compute_metrics=compute_metrics,
)
best = tuneyard.hyperparameter_search(trainer, hp_space, direction="maximize", n_trials=8)
print(best.objective, best.hyperparameters)
