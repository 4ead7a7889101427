"""A search's last step: the export, its check, and the baselines."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support.rounding import outputs

from tuneyard.core.doubts import Doubts
from tuneyard.core.family import SavedTrial
from tuneyard.data.text.task import Task
from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.transformer.model import TransformerModel

pytestmark = pytest.mark.slow

CONFIG = {"lr": 3e-3, "batch_size": 16}


def finish(trainer, folder, config=CONFIG, epochs=1, best_epoch=1):
    """Trains a trial, and exports it from its checkpoint."""
    trainer.start(config, 0, epochs)
    for epoch in range(1, epochs + 1):
        trainer.train_epoch(epoch)
    trainer.save(folder / "last")
    trainer.start(config, 0, epochs)
    saved = SavedTrial(0, config, 0, best_epoch, folder / "last")
    return trainer.finish([saved], folder / "best", None)


@pytest.mark.parametrize("kind", ["classes", "pairs", "number", "multilabel", "tags"])
def test_baselines_learn_and_have_the_trials_scores(make_trainer, kind, tmp_path, caplog):
    trainer, prepared = make_trainer(kind)
    found, metric = finish(trainer, tmp_path), prepared.metric.removeprefix("val_")
    names = ["most frequent tag"] if kind == "tags" else ["TF-IDF", "frozen model"]
    assert list(found.baselines) == ["trivial", *names] and caplog.messages == []
    trivial, words, *frozen = (scores["test"] for scores in found.baselines.values())
    assert words[metric] > 0.9 > trivial[metric] and words.keys() == found.test.keys()
    assert all(scores["loss"] < trivial["loss"] for scores in frozen)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("classes", {}),
        ("classes", {"threshold": 0.99, "positive": "happy"}),
        ("multilabel", {"class_weight": "balanced"}),
    ],
)
def test_pipeline_decides_as_predict_does_from_the_head_alone(make_trainer, kind, flags, tmp_path):
    from transformers import pipeline

    from tuneyard.models.transformer.predictor import TransformerPredictor

    trainer, _ = make_trainer(kind, **flags)
    finish(trainer, tmp_path, epochs=2)
    task, texts = Task.read(tmp_path / "best"), trainer._data.val["val"].inputs()[0]
    ours = TransformerPredictor(tmp_path / "best").predict(
        pd.DataFrame({"text": texts}), Doubts(), probabilities=True
    )
    answers = pipeline("text-classification", str(tmp_path / "best"))(texts, top_k=None)
    theirs = pd.DataFrame({one["label"]: one["score"] for one in row} for row in answers)[
        task.labels
    ]
    if kind == "multilabel":
        assert ours.prediction.tolist() == [
            [*theirs.columns[row]] for row in theirs.to_numpy() > 0.5
        ]
    else:
        assert ours.prediction.tolist() == theirs.idxmax(axis=1).tolist()
    given = ours.filter(like="probability_").to_numpy()
    assert flags or np.allclose(given, theirs, atol=1e-4)
    trainer.start(CONFIG, 0, 1)
    trainer.load_weights(tmp_path / "last")
    logits = trainer._val_logits()
    assert (tuned := trainer._scorer.tuned(logits)).scale != 1
    np.testing.assert_allclose(given, tuned.natural(logits), atol=1e-4)


def test_after_a_split_by_time_the_export_knows_the_latest_class(make_trainer, tmp_path):
    from tuneyard.models.transformer.predictor import TransformerPredictor

    labels = np.resize(["a", "b"], 300)
    labels[250::2] = "c"
    rows = pd.DataFrame(
        {"text": [f"{one} {at % 7}" for at, one in enumerate(labels)], "label": labels}
    )
    rows.assign(day=pd.date_range("2024", periods=300)).to_csv(tmp_path / "t.csv", index=False)
    trainer, _ = make_trainer(data=str(tmp_path / "t.csv"), found_split={"rule": "time:day"})
    found = finish(trainer, tmp_path, epochs=6, best_epoch=6)
    assert found.test["accuracy"] < 0.9 and found.refitted == [0]
    assert TransformerPredictor(tmp_path / "best").predict(rows).prediction.tolist() == [*labels]


class Forgetful(TransformerModel):
    def build(self, config):
        model = self.pretrained()
        offset = (
            model.classifier.bias.detach().clone().normal_()
        )  # Saved nowhere, and new at each load.
        model.classifier.register_forward_hook(lambda _, __, logits: logits + offset)
        return model


def test_an_export_that_answers_differently_is_an_error(make_trainer, tmp_path):
    with pytest.raises(TuneyardError, match="answers differently"):
        finish(make_trainer(model=Forgetful)[0], tmp_path)


class Squashed(TransformerModel):
    def build(self, config):
        model = self.pretrained()
        model.classifier.register_forward_hook(lambda _, __, logits: logits.tanh())
        return model


def test_a_model_that_goes_on_after_its_head_is_calibrated_outside_it(make_trainer, tmp_path):
    finish(make_trainer(model=Squashed, threshold=0.9)[0], tmp_path, epochs=2)
    assert Task.read(tmp_path / "best").scale != 1


class OwnLora(TransformerModel):
    def build(self, config):
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
        return get_peft_model(self.pretrained(), adapters)


@pytest.mark.parametrize(
    ("kind", "base", "model"),
    [("classes", "distilbert", None), ("number", "bert", None), ("pairs", "roberta", OwnLora)],
)
def test_lora_saves_what_trains_and_exports_a_plain_model(
    make_trainer, tiny_kin, kind, base, model, tmp_path
):
    from safetensors.torch import load_file
    from transformers import AutoModelForSequenceClassification

    trainer, _ = make_trainer(kind, model, model_name_or_path=tiny_kin(base))
    config = CONFIG | {"lr": 1e-2} | ({} if model else {"lora": 2})
    found = finish(trainer, tmp_path, config, epochs=8)
    assert found.test["loss"] < 0.6 * found.baselines["trivial"]["test"]["loss"]
    trainer.start(config, 0, 1)
    trainer.load_weights(tmp_path / "last")
    adapted = outputs(trainer)
    saved = load_file(tmp_path / "last" / "adapters.safetensors")
    assert all("lora_" in name or "classifier" in name for name in saved)
    assert all(tensor.any() for tensor in saved.values())
    assert not (tmp_path / "last" / "model.safetensors").exists()
    _, loading = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "best", output_loading_info=True
    )
    assert not any(loading.values())

    for again, builder in [(CONFIG, None), (config, model)]:
        restored, _ = make_trainer(kind, builder, restore=tmp_path / "best")
        restored.start(again, 1, 1)
        restored.load_weights(tmp_path / "best")
        np.testing.assert_allclose(outputs(restored), adapted, atol=1e-3 * adapted.std())
    with pytest.raises(InputError, match="LoRA checkpoint.*best/"):
        make_trainer(kind, restore=tmp_path / "last")


def test_merging_adapters_copies_nothing_on_the_models_device(make_trainer, monkeypatch):
    import torch

    from tuneyard.models.transformer import lora

    trainer, _ = make_trainer()
    trainer.start({"lora": 2}, 0, 1)
    trainer.train_epoch(1)
    before = outputs(trainer)
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setattr(kind, "__deepcopy__", lambda *given: pytest.fail("Copied in place."))
    assert not lora.is_adapted(lora.merged(trainer.network))
    np.testing.assert_array_equal(outputs(trainer), before)


def test_the_speed_of_scoring_leaves_out_the_first_pass(make_trainer, monkeypatch):
    """On a clock that stands still, except for a second in each pass and an hour in the first."""
    trainer, prepared = make_trainer(choices={"max_length": [8, 16]})
    trainer.start({}, 0, 2)
    passes, score = [], trainer._val_logits
    monkeypatch.setattr(trainer, "_val_logits", lambda: passes.append(1) or score())
    clock = SimpleNamespace(perf_counter=lambda: len(passes) + 3600 * bool(passes))
    monkeypatch.setattr("tuneyard.models.transformer.trainer.time", clock)
    speeds = [trainer.train_epoch(epoch)["rows_per_second"] for epoch in (1, 2)]
    assert speeds == [prepared.rows["val_rows"]] * 2 and len(passes) == 3


def test_each_searched_model_is_exported_with_its_own_tokenizer_and_limit(
    make_trainer, tiny_model, tiny_decoder, tmp_path
):
    from tuneyard.models.transformer.predictor import TransformerPredictor

    models = {"Bert": str(tiny_model), "GPT2": str(tiny_decoder)}
    choices = {"model_name_or_path": [*models.values()], "max_length": [8, 16]}
    trainer, prepared = make_trainer(choices=choices)
    assert list(prepared.ranges) == ["lr_factor"]
    for (name, path), limit in zip(models.items(), (16, 8), strict=True):
        base = {"model_name_or_path": path, "max_length": limit}
        tested = finish(trainer, tmp_path / name, base).test
        assert tested == finish(make_trainer(**base)[0], tmp_path / f"{name}-alone", {}).test
        assert name in (tmp_path / name / "best" / "tokenizer_config.json").read_text()
        predictor = TransformerPredictor(tmp_path / name / "best")
        predictor.predict(pd.DataFrame({"text": ["so " * 20]}), doubts := Doubts())
        assert doubts.summary() == [f"Rows with text that was truncated to {limit} tokens: 1."]
