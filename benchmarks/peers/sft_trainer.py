"""The LoRA grid in `SFTTrainer.hyperparameter_search`, in bf16, on a card if there is one."""

import argparse
import json

import datasets
import optuna
import peft
import torch
import transformers
import trl
from trl.trainer.utils import add_fused_lm_head

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--grid", type=json.loads)
given = parser.parse_args()


def rows(name):
    return datasets.Dataset.from_csv(name).rename_columns({"mr": "prompt", "ref": "completion"})


def new_model(trial=None):
    rank = trial.suggest_categorical("lora", given.grid["lora"]) if trial else 8
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=32, target_modules="all-linear"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model)
    return peft.get_peft_model(model, adapters)


def model_init(trial):
    """With the fast head that SFTTrainer gives only to the model that it is made with."""
    model = new_model(trial)
    add_fused_lm_head(model.get_base_model(), outputs=("log_probs", "entropy", "is_top1"))
    return model


trainer = trl.SFTTrainer(
    model=new_model(),
    args=trl.SFTConfig(
        "trainer",
        per_device_train_batch_size=8,
        num_train_epochs=1,
        eval_strategy="epoch",
        save_strategy="no",
        bf16=True,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=rows("train.csv"),
    eval_dataset=rows("val.csv"),
)
trainer.model_init = model_init  # SFTTrainer has no argument for it.
best = trainer.hyperparameter_search(
    hp_space=lambda trial: {
        "learning_rate": trial.suggest_categorical("learning_rate", given.grid["lr"])
    },
    compute_objective=lambda metrics: metrics["eval_loss"],
    n_trials=len(given.grid["lr"]) * len(given.grid["lora"]),
    backend="optuna",
    sampler=optuna.samplers.GridSampler(
        {"learning_rate": given.grid["lr"], "lora": given.grid["lora"]}
    ),
)
print("score", best.objective)
