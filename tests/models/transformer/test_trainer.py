import math
import shutil
from operator import attrgetter

import pandas as pd
import pytest
from support.rounding import assert_scores_agree

from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.transformer.model import TransformerModel

pytestmark = pytest.mark.slow

CONFIG = {"lr": 5e-3, "batch_size": 16}


def train(trainer, epochs, config=CONFIG, seed=0):
    trainer.start(config, seed, epochs)
    return [trainer.train_epoch(epoch) for epoch in range(1, epochs + 1)]


def distance(first, second):
    assert first.tensors.keys() == second.tensors.keys()
    return max(float((first.tensors[n] - second.tensors[n]).abs().max()) for n in first.tensors)


class NoDropout(TransformerModel):
    def build(self, config):
        return self.pretrained(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


@pytest.mark.parametrize("kind", ["classes", "pairs", "number", "multilabel", "tags"])
def test_each_kind_learns_and_reports_the_promised_metrics(make_trainer, kind, capfd, tested):
    trainer, prepared = make_trainer(kind)
    last = train(trainer, 12 if kind == "multilabel" else 6)[-1]
    assert list(last) == prepared.metrics
    assert last[prepared.metric] > 0.9
    assert tested(trainer)[prepared.metric.removeprefix("val_")] > 0.9
    assert capfd.readouterr() == ("", "")
    if kind == "number":  # The targets lie around 2005, and spread by 5.
        assert last["val_rmse"] < 2.5


@pytest.mark.parametrize("kind", ["number", "tags"])
def test_a_loaded_trial_equals_one_that_never_stopped(make_trainer, kind, tmp_path):
    whole, _ = make_trainer(kind)
    whole.start(CONFIG, 3, 2)
    whole.train_epoch(1)
    whole.save(tmp_path)
    expected = whole.train_epoch(2)

    reused, _ = make_trainer(kind)
    train(reused, 1, {"lr": 1e-2, "batch_size": 50}, seed=9)
    reused.start(CONFIG, 3, 2)
    reused.load(tmp_path)
    assert reused.train_epoch(2) == expected
    assert distance(reused.snapshot(), whole.snapshot()) == 0
    assert train(reused, 2, seed=3)[-1] == expected
    assert train(reused, 2, seed=4)[-1] != expected
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_an_epoch_equals_a_plain_torch_loop(make_trainer):
    """The packed embedding, the clipping and the shortened last layer change no result."""
    import torch
    import transformers
    from torch.nn.utils import parametrize

    trainer, _ = make_trainer(model=NoDropout)
    trainer.start({"lr": 3e-3, "batch_size": 32, "warmup": 0, "weight_decay": 0.1}, 0, 1)
    plain = transformers.BertForSequenceClassification(trainer.network.config)
    plain.load_state_dict(trainer.network.state_dict())
    batches, widths = [], []
    trainer.network.register_forward_pre_hook(
        lambda module, _, inputs: batches.append(inputs) if module.training else None,
        with_kwargs=True,
    )
    last_layer = trainer.network.bert.encoder.layer[-1].output
    last_layer.register_forward_hook(lambda *call: widths.append(call[-1].shape[1]))
    trainer.train_epoch(1)
    assert set(widths) == {1}

    class Fivefold(torch.nn.Module):
        def forward(self, stored):
            return stored * 5

        def right_inverse(self, value):
            return value / 5

    for name in ("weight", "bias"):
        parametrize.register_parametrization(plain.classifier, name, Fivefold())
    named = dict(plain.named_parameters())
    decayed = [name for name in named if named[name].ndim > 1 and "embeddings" not in name]
    groups = [{"params": [p], "weight_decay": 0.1 * (name in decayed)} for name, p in named.items()]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, len(batches))
    for inputs in batches:
        bad_words = torch.tensor([8, 9, 10])
        labels = torch.isin(inputs["input_ids"], bad_words).any(1).long()
        optimizer.zero_grad()
        logits = plain(**inputs).logits
        torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    for name, tensor in trainer.snapshot().tensors.items():
        # Softmax ignores the key bias, so Adam magnifies its gradient of pure rounding error.
        if not name.endswith("key.bias"):
            torch.testing.assert_close(tensor, attrgetter(name)(plain), atol=1e-4, rtol=0)


def test_the_rate_warms_up_and_decays_to_zero():
    from tuneyard.models.transformer.optimizer import rate_factor

    assert [rate_factor(step, 6, 0.3) for step in range(7)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]


def test_batches_hold_every_row_once_with_little_padding():
    import numpy as np

    from tuneyard.models.transformer.batches import training_order

    lengths = np.random.default_rng(0).integers(5, 100, 3333)
    order = training_order(lengths, 32, np.random.default_rng(1))
    assert sorted(np.concatenate(order)) == list(range(3333)) and len(order) == 105
    assert sum(len(rows) * lengths[rows].max() for rows in order) < 1.05 * lengths.sum()


def test_pooled_dropout_drops_its_share_with_a_new_mask_each_time():
    import numpy as np
    import torch

    from tuneyard.models.transformer.patches import fast_cpu

    original, layer = torch.nn.functional.dropout, torch.nn.Dropout(0.2)
    with fast_cpu(np.random.default_rng(0)):
        first, second = (layer(torch.ones(100_000)) for _ in range(2))
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    assert float((first + second == 0).float().mean()) == pytest.approx(0.04, abs=0.005)
    assert torch.nn.functional.dropout is original


def limit_memory(trainer, rows):
    import torch

    def check(module, _, inputs):
        if len(inputs["input_ids"]) > rows:
            raise torch.OutOfMemoryError

    trainer.network.register_forward_pre_hook(check, with_kwargs=True)


@pytest.mark.parametrize("kind", ["classes", "tags"])
def test_out_of_memory_accumulates_to_the_same_batch(make_trainer, kind):
    trainer, _ = make_trainer(kind, model=NoDropout)
    expected = train(trainer, 1)[0]
    trainer.start(CONFIG, 0, 1)
    limit_memory(trainer, rows=5)
    assert_scores_agree([trainer.train_epoch(1)], [expected], abs=1e-4)

    limit_memory(trainer, rows=0)
    with pytest.raises(TuneyardError, match="single row.*--max_length"):
        trainer.train_epoch(1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_numbers_far_from_zero(make_trainer, monkeypatch, caplog, precision):
    fast = "tuneyard.models.transformer.hardware.fast_precisions"
    monkeypatch.setattr(fast, lambda device: [precision])
    trainer, _ = make_trainer("number", precision="auto")
    half = train(trainer, 6)[-1]
    assert half["val_rmse"] < 2.5

    monkeypatch.setattr(fast, lambda device: [])
    assert caplog.messages == []
    trainer, _ = make_trainer("number", precision=precision)
    assert caplog.messages == [f"This cpu device has no {precision}, so training uses fp32."]
    assert train(trainer, 6)[-1] != half


def test_a_model_that_fails_in_half_precision_gets_fp32(
    make_trainer, tiny_kin, monkeypatch, caplog
):
    monkeypatch.setattr("tuneyard.models.transformer.hardware.fast_precisions", lambda _: ["bf16"])
    auto, full, half = (
        make_trainer(model_name_or_path=tiny_kin("deberta"), precision=precision)[0]
        for precision in ("auto", "fp32", "bf16")
    )
    assert train(auto, 1) == train(full, 1)
    (said,) = caplog.messages
    assert "cannot run in half precision" in said and said.endswith("so training uses fp32.")
    with pytest.raises(InputError, match="Pass --precision fp32"):
        train(half, 1)


def test_weights_that_were_saved_transposed_train_like_any_others(
    make_trainer, tiny_model, tmp_path
):
    import torch
    from safetensors.torch import load_file

    folder = shutil.copytree(tiny_model, tmp_path / "bin", ignore=lambda *_: ["model.safetensors"])
    weights = load_file(tiny_model / "model.safetensors")
    weights = {name: weight.t().contiguous().t() for name, weight in weights.items()}
    torch.save(weights, folder / "pytorch_model.bin")
    trainer, _ = make_trainer(model_name_or_path=str(folder))
    assert train(trainer, 1) == train(make_trainer()[0], 1)
    assert all(weight.is_contiguous() for weight in trainer.network.parameters())


def test_a_diverged_trial_scores_nan(make_trainer):
    trainer, prepared = make_trainer()
    scores = train(trainer, 2, {"lr": 1e30})[-1]
    assert list(scores) == prepared.metrics and all(map(math.isnan, scores.values()))


@pytest.mark.parametrize("kind", ["classes", "multilabel"])
def test_class_weights_raise_a_rare_class_in_training_and_not_its_probability(
    make_trainer, kind, tmp_path
):
    from tuneyard.models.transformer.predictor import TransformerPredictor

    rare, usual = ("rare", "usual") if kind == "classes" else (["rare"], ["usual"])
    rows = pd.DataFrame({"text": "so", "label": [rare, *[usual] * 9] * 20})
    rows.to_parquet(data := tmp_path / "rows.parquet")
    for weight, share in {None: 0.1, "balanced": 0.5}.items():
        trainer, _ = make_trainer(data=str(data), class_weight=weight)
        train(trainer, 8, {"lr": 5e-3, "batch_size": 80})
        trainer.export(tmp_path / "best")
        given = TransformerPredictor(tmp_path / "best").predict(rows[:1], probabilities=True)
        assert given["probability_rare"][0] == pytest.approx(0.1, abs=0.08)
        learnt = trainer._task.target.natural(trainer._val_logits())
        assert learnt[0, 0] == pytest.approx(share, abs=0.1)


def test_progress_counts_the_batches(make_trainer):
    trainer, _ = make_trainer()
    calls = []
    trainer.start({"batch_size": 64}, 0, 1)
    trainer.train_epoch(1, lambda *call: calls.append(call))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("kind", ["classes", "number"])
def test_restore_continues_from_the_snapshot(make_trainer, kind, tmp_path, tested):
    trainer, _ = make_trainer(kind)
    train(trainer, 1)
    snapshot, expected = trainer.snapshot(), tested(trainer)
    train(trainer, 1, seed=1)
    trainer.write_weights(snapshot, tmp_path)

    restored, _ = make_trainer(kind, restore=tmp_path)
    restored.start(CONFIG, 5, 1)
    assert tested(restored) == expected
    restored.load_weights(tmp_path)
    assert tested(restored) == expected
    for flags in [{"max_length": 9}, {"labels": "sad,happy"}, {"model_name_or_path": "a/b"}]:
        with pytest.raises(InputError, match="conflicts with the model of --restore"):
            make_trainer(kind, restore=tmp_path, **flags)
    with pytest.raises(InputError, match="model of the text space"):
        make_trainer("tags", restore=tmp_path)


@pytest.mark.parametrize(
    ("labels", "kept"), [("happy,sad", True), ("sad,happy", False), ("happy,sad,calm", False)]
)
def test_a_pretrained_head_is_kept_only_for_the_same_labels(make_trainer, tmp_path, labels, kept):
    trainer, _ = make_trainer()
    train(trainer, 1)
    trainer.write_weights(trainer.snapshot(), tmp_path)
    other, _ = make_trainer(model_name_or_path=str(tmp_path), labels=labels)
    other.start(CONFIG, 1, 1)
    assert other.network.classifier.weight.equal(trainer.network.classifier.weight) == kept
    assert other.network.bert.pooler.dense.bias.any() == kept
    assert list(other.network.config.label2id) == labels.split(",")


@pytest.mark.parametrize(
    ("kind", "flags", "reset"),
    [("classes", {}, True), ("classes", {"plain_recipe": True}, False), ("number", {}, False)],
)
def test_a_new_head_for_classes_reads_the_first_token_unmixed(make_trainer, kind, flags, reset):
    trainer, _ = make_trainer(kind, **flags)
    trainer.start(CONFIG, 0, 1)
    weight = trainer.network.bert.pooler.dense.weight
    assert weight.equal(weight.diag().diag()) == reset


def test_label_smoothing_bounds_the_training_loss_alone_and_is_refused_where_it_cannot_apply(
    make_trainer,
):
    plain, smoothed = (train(make_trainer(label_smoothing=share)[0], 6)[-1] for share in (0, 0.4))
    floor = -0.8 * math.log(0.8) - 0.2 * math.log(0.2)  # The entropy of a smoothed target.
    assert floor <= smoothed["loss"] < floor + 0.03
    assert max(plain["val_loss"], smoothed["val_loss"]) < 0.1
    for kind, flags in [("number", {}), ("tags", {}), ("classes", {"class_weight": "balanced"})]:
        with pytest.raises(InputError, match="--label_smoothing needs"):
            make_trainer(kind, label_smoothing=0.1, **flags)


@pytest.mark.parametrize(
    ("kind", "flags", "dropout"),
    [("number", {}, False), ("number", {"plain_recipe": True}, True), ("classes", {}, True)],
)
def test_a_number_is_learnt_without_dropout(make_trainer, kind, flags, dropout):
    usual = train(make_trainer(kind, **flags)[0], 1)
    assert (usual != train(make_trainer(kind, model=NoDropout, **flags)[0], 1)) == dropout


def test_without_calibration_labels_are_not_smoothed_under_a_fixed_threshold(make_trainer):
    fixed, unsmoothed, usual = (
        train(make_trainer(**flags)[0], 1)[0]["loss"]
        for flags in ({"threshold": 0.97, "plain_scores": True}, {"label_smoothing": 0}, {})
    )
    assert fixed == unsmoothed != usual


def test_a_mistyped_config_change_is_named(make_trainer):
    class Mistyped(TransformerModel):
        def build(self, config):
            return self.pretrained(num_hiden_layers=1)

    trainer, _ = make_trainer(model=Mistyped)
    with pytest.raises(InputError, match='Did you mean "num_hidden_layers"'):
        trainer.start({}, 0, 1)


def test_a_change_that_discards_the_pretrained_weights_is_refused(make_trainer):
    class Wider(TransformerModel):
        def build(self, config):
            return self.pretrained(hidden_size=48)

    trainer, _ = make_trainer(model=Wider)
    with pytest.raises(InputError, match="pretrained weights fit after changing hidden_size"):
        trainer.start({}, 0, 1)
