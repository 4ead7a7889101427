"""Trains LoRA to answer the column `text` with `reply`: python sft_lora.py FILE.csv MODEL"""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import tuneyard

file, name = sys.argv[1:]
rows = load_dataset("csv", data_files=file, split="train")
rows = rows.map(
    lambda row: {"prompt": row["text"] + "\n", "completion": row["reply"]},
    remove_columns=rows.column_names,
)
rows = rows.train_test_split(0.2, seed=0)


def hp_space(trial):
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        "r": trial.suggest_categorical("r", [4, 16]),
        "lora_alpha": trial.suggest_categorical("lora_alpha", [16, 32]),
    }


trainer = SFTTrainer(
    name,
    args=SFTConfig(
        "sft-lora",
        eval_strategy="steps",
        eval_steps=0.34,
        num_train_epochs=1,
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05),
)
best = tuneyard.hyperparameter_search(trainer, hp_space, n_trials=4)
print(best.objective, best.hyperparameters)
