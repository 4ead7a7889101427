"""The usual `Trainer` scripts, with the one line changed."""

import runpy
import sys
from pathlib import Path

import pytest
from support.running import ROOT, status

import tuneyard

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    import datasets
    import torch

    monkeypatch.setenv("CI", "1")  # Or TRL sends telemetry.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a trial. The number of threads changes the rounding.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def arguments(script, reviews_csv, tiny_model, tiny_decoder, tmp_path):
    import transformers as hf

    if script == "images":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = hf.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
        hf.ViTModel(config).save_pretrained("vit")
        hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("vit")
        return ["64", str(tmp_path / "vit")]
    Path("few.csv").write_text("".join(reviews_csv.read_text().splitlines(True)[:61]))
    if script == "seq2seq":
        names = ["input_ids", "attention_mask"]
        tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model, model_input_names=names)
        sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
        hf.T5ForConditionalGeneration(config).save_pretrained("t5")
        tokenizer.save_pretrained("t5")
    return [
        "few.csv",
        str({"text_classes": tiny_model, "sft_lora": tiny_decoder}.get(script, "t5")),
    ]


@pytest.fixture
def run_script(script, arguments, monkeypatch):
    """Runs the script with this function in the place of the search. Returns its globals."""

    def run(search):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [script, *arguments])
            patch.setattr(tuneyard, "hyperparameter_search", search, raising=False)
            return runpy.run_path(str(ROOT / "examples/trainer" / f"{script}.py"), None, "__main__")

    return run


def searching(**flags):
    search = tuneyard.hyperparameter_search
    flags |= {"debug": True, "mlflow": "off", "n_trials": 2}
    return lambda *given, **named: search(*given, **named | flags)


def train_plainly(run_script, settings, monkeypatch):
    """The scores of `trainer.train()`, had the settings been typed into the script."""
    import optuna
    from peft import LoraConfig
    from transformers import TrainingArguments
    from transformers.trainer_utils import BestRun

    for kind in (TrainingArguments, LoraConfig):

        def typed_in(self, usual=kind.__post_init__):
            vars(self).update({name: settings[name] for name in settings.keys() & vars(self)})
            usual(self)

        monkeypatch.setattr(kind, "__post_init__", typed_in)
    trainer = run_script(lambda *_, **__: BestRun("", 0, {}))["trainer"]
    if "dropout" in settings:
        build = trainer.model_init
        trainer.model_init = lambda: build(optuna.trial.FixedTrial(settings))
    trainer.train()
    return [row for row in trainer.state.log_history if "eval_loss" in row], trainer


SCRIPTS = {
    "text_classes": ("eval_accuracy", "text-classification"),
    "images": ("eval_loss", "image-classification"),
    "seq2seq": ("eval_chrf", None),
    "sft_lora": ("eval_loss", "text-generation"),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_winner_is_what_plain_training_gives(script, run_script, monkeypatch):
    import torch
    import transformers as hf

    metric, task = SCRIPTS[script]
    made = run_script(searching(output="s", schedule="random"))
    best, found = made["best"], status("s")
    rows, plain = train_plainly(run_script, best.hyperparameters, monkeypatch)
    history = found["trials"][int(best.run_id)]["history"]
    assert len(history) > 1
    assert [row["eval_loss"] for row in history] == [row["eval_loss"] for row in rows]
    assert best.objective == rows[-1][metric]

    assert not [*Path("s/best").rglob("*.pt")]
    if task:
        served = hf.pipeline(task, "s/best")
        limit = {"max_new_tokens": 3} if script == "sft_lora" else {}
        assert served(made["images"][0] if script == "images" else "the film", **limit)
        model = served.model
    else:
        model = hf.AutoModelForSeq2SeqLM.from_pretrained("s/best")
        assert hf.AutoTokenizer.from_pretrained("s/best")("the film")
    trained = getattr(plain.model, "get_base_model", lambda: plain.model)()
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("script", SCRIPTS)
def test_interrupted_search_goes_on_exactly(script, run_script, monkeypatch):
    from tuneyard.core.process import Interrupted
    from tuneyard.decisions.controller import Controller

    whole = run_script(searching(output="whole"))["best"]

    def receive_and_stop(*given, usual=Controller.receive):
        usual(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((Interrupted, KeyboardInterrupt)):
        patch.setattr(Controller, "receive", receive_and_stop)
        run_script(searching(output="s"))
    assert len(status("s")["trials"][0]["history"]) == 1
    assert run_script(searching(output="s", resume=True))["best"][:3] == whole[:3]
    assert status("s")["trials"] == status("whole")["trials"]


@pytest.mark.parametrize("script", ["sft_lora"])
def test_sft_trainer_takes_a_model_init_that_is_set_on_it(script, arguments, run_script):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def model_init(trial):
        shape = {name: trial.params[name] for name in ("r", "lora_alpha")}
        config = LoraConfig(task_type="CAUSAL_LM", **shape)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(arguments[1]), config)

    search = searching(output="s")

    def with_model_init(trainer, *given, **named):
        trainer.model_init = model_init
        return search(trainer, *given, **named)

    best = run_script(with_model_init)["best"]
    assert LoraConfig.from_pretrained("s/best").r == best.hyperparameters["r"]
