"""Classifies pictures of digits, with random rotations: python images.py ROWS MODEL"""

import random
import sys

import numpy as np
from datasets import Dataset
from PIL import Image
from ray import tune
from sklearn.datasets import load_digits
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    Trainer,
    TrainingArguments,
)

import tuneyard

count, name = int(sys.argv[1]), sys.argv[2]
processor = AutoImageProcessor.from_pretrained(name)
digits = load_digits()
images = [Image.fromarray(np.uint8(one * 15)).convert("RGB") for one in digits.images[:count]]
rows = Dataset.from_dict({"image": images, "label": digits.target[:count]})
rows = rows.train_test_split(0.25, seed=0)


def encode(batch):
    return {**processor(batch["image"], return_tensors="pt"), "labels": batch["label"]}


def augment(batch):
    turned = [image.rotate(random.uniform(-15, 15)) for image in batch["image"]]
    return encode({"image": turned, "label": batch["label"]})


def model_init():
    return AutoModelForImageClassification.from_pretrained(
        name, num_labels=10, ignore_mismatched_sizes=True
    )


def hp_space(_):
    return {"learning_rate": tune.loguniform(1e-4, 3e-3), "weight_decay": tune.uniform(0, 0.1)}


trainer = Trainer(
    model_init=model_init,
    args=TrainingArguments(
        "images",
        eval_strategy="steps",
        eval_steps=5,
        num_train_epochs=2,
        remove_unused_columns=False,
    ),
    train_dataset=rows["train"].with_transform(augment),
    eval_dataset=rows["test"].with_transform(encode),
    processing_class=processor,
)
best = tuneyard.hyperparameter_search(trainer, hp_space, backend="ray", n_trials=4)
print(best.objective, best.hyperparameters)
