"""Learns to write the column `reply` from `text`: python seq2seq.py FILE.csv MODEL"""

import sys

import numpy as np
from datasets import load_dataset
from ray import tune
from sacrebleu import corpus_chrf
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import tuneyard

file, name = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
rows = load_dataset("csv", data_files=file, split="train").select_columns(["text", "reply"])
rows = rows.map(lambda batch: tokenizer(batch["text"], text_target=batch["reply"]), batched=True)
rows = rows.train_test_split(0.2, seed=0)


def decode(tokens):
    padded = np.where(tokens < 0, tokenizer.pad_token_id, tokens)
    return tokenizer.batch_decode(padded, skip_special_tokens=True)


def compute_metrics(found):
    return {"chrf": corpus_chrf(decode(found.predictions), [decode(found.label_ids)]).score}


trainer = Seq2SeqTrainer(
    model_init=lambda: AutoModelForSeq2SeqLM.from_pretrained(name),
    args=Seq2SeqTrainingArguments(
        "seq2seq",
        eval_strategy="epoch",
        num_train_epochs=2,
        predict_with_generate=True,
        generation_max_length=24,
    ),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    processing_class=tokenizer,
    compute_metrics=compute_metrics,
)
best = tuneyard.hyperparameter_search(
    trainer,
    hp_space=lambda _: {
        "learning_rate": tune.loguniform(1e-4, 3e-3),
        "gradient_accumulation_steps": tune.choice([1, 2]),
    },
    compute_objective=lambda metrics: metrics["eval_chrf"],
    direction="maximize",
    backend="ray",
    n_trials=4,
)
print(best.objective, best.hyperparameters)
