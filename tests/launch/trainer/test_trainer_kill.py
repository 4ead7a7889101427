"""A script with no `__main__` guard, killed inside an epoch on a real cluster."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.running import FORKED_PYTHON, status, tuneyard_run

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, sys, time
import datasets, transformers as hf, tuneyard
from ray import tune

name, output = sys.argv[1:]
datasets.disable_caching()  # Its files are then temporary.
tokenizer = hf.AutoTokenizer.from_pretrained(name)
rows = datasets.load_from_disk("rows").map(lambda row: tokenizer(row["text"]))


class Gate(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 12 and pathlib.Path("gate").exists():
            pathlib.Path("waiting").touch()
            time.sleep(600)


trainer = hf.Trainer(
    model_init=lambda: hf.AutoModelForMaskedLM.from_pretrained(name),
    args=hf.TrainingArguments(
        "own", eval_strategy="steps", eval_steps=5, num_train_epochs=2,
        per_device_train_batch_size=4, gradient_accumulation_steps=2,
    ),
    train_dataset=rows,
    eval_dataset=rows.take(16),
    data_collator=hf.DataCollatorForLanguageModeling(tokenizer),
    callbacks=[Gate()],
)
tuneyard.hyperparameter_search(
    trainer, lambda _: {"learning_rate": tune.loguniform(1e-3, 1e-2)}, n_trials=2, concurrency=1,
    mlflow="off", dashboard=False, output=output, debug=output == "whole",
)
"""


def test_killed_search_equals_unbroken_search(tiny_model, reviews_csv):
    """Dropout, the order of rows and the collator's masks are all random."""
    from datasets import Dataset

    lines = reviews_csv.read_text().splitlines()[1:65]
    Dataset.from_dict({"text": [line.split(",")[0] for line in lines]}).save_to_disk("rows")
    Path("train.py").write_text(SCRIPT)
    command = [*FORKED_PYTHON, "train.py", str(tiny_model)]
    subprocess.run([*command, "whole"], check=True, timeout=300)

    Path("gate").touch()
    with subprocess.Popen([sys.executable, *command[3:], "s"]) as process:
        try:
            deadline = time.monotonic() + 180
            while not (Path("waiting").exists() and len(status("s")["trials"][0]["history"]) == 2):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            process.kill()
    Path("gate").unlink()
    Path("rows").rename("gone")
    tuneyard_run("--resume", "s")

    assert status("s")["trials"] == status("whole")["trials"]
    weights = [Path(name, "best/model.safetensors").read_bytes() for name in ("s", "whole")]
    assert weights[0] == weights[1]
