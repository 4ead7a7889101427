"""The GPU path. Each test runs on a CPU with recorded graphs, and on a card if there is one."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
from support.rounding import assert_scores_agree, outputs

from tuneyard.models.transformer.model import TransformerModel

pytestmark = pytest.mark.slow

# No set of rows divides by 19, so each epoch has a short batch.
CONFIG = {"lr": 2e-3, "batch_size": 19, "weight_decay": 0.5}
CHECKS = 2
"""The replays that check new graphs: one for training and one for the validation rows."""


class Card:
    """Makes trainers that take the GPU path, and counts their captures and replays."""

    def __init__(self, real, make_trainer, monkeypatch):
        self.real, self._make, self._patch = real, make_trainer, monkeypatch
        self.captures = self.replays = 0
        self.falsify = lambda capture, work, warm_up: capture(work, warm_up)

    def trainer(self, kind="classes", **flags):
        """From the first call on, no trainer of the test takes the CPU path."""
        from support.recorder import Recorder

        from tuneyard.models.transformer import graphs, hardware

        if not self.real:
            self._patch.setattr(hardware, "is_gpu", lambda device: True)
            self._patch.setattr(hardware, "fast_precisions", lambda device: ["bf16", "fp16"])
            self._patch.setattr(graphs, "Capturer", Recorder)
        if not hasattr(self, "_capture"):
            self._capture = graphs.Capturer.capture
            self._patch.setattr(graphs.Capturer, "capture", lambda *a, **k: self._counted(*a, **k))
        self._patch.setattr(graphs, "NARROWEST", 4)  # The rows have 5 to 17 tokens.
        flags = {"per_device_eval_batch_size": 7} | flags
        return self._make(kind, gpus=int(self.real), **flags)[0]

    def _counted(self, capturer, work, warm_up):
        graph = self.falsify(partial(self._capture, capturer), work, warm_up)
        self.captures += 1

        def replay():
            self.replays += 1
            graph()

        return replay

    @contextmanager
    def no_host_reads(self):
        import torch
        from support import recorder

        with ExitStack() as stack:
            if self.real:
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
            else:
                stack.enter_context(recorder.no_host_reads())
            yield


@pytest.fixture(params=["recorded", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, make_trainer, monkeypatch):
    from transformers import AttentionMaskInterface

    masks = AttentionMaskInterface._global_mapping  # A GPU trainer changes them for good.
    monkeypatch.setattr(AttentionMaskInterface, "_global_mapping", dict(masks))
    return Card(request.param == "cuda", make_trainer, monkeypatch)


def train(trainer, epochs=(1,), config=CONFIG, seed=0, load=None):
    """The scores of these epochs out of two, and the weights after them."""
    trainer.start(config, seed, 2)
    if load:
        trainer.load(load)
    return [trainer.train_epoch(epoch) for epoch in epochs], trainer.snapshot().tensors


def assert_same(actual, expected, tolerance=1e-4):
    import torch

    assert_scores_agree(actual[0], expected[0], rel=10 * tolerance)
    for name, weight in expected[1].items():
        ours = actual[1][name]
        # Softmax ignores the key bias, so Adam magnifies its gradient of pure rounding error.
        if name.endswith("c_attn.bias"):
            ours, weight = ours.view(3, -1)[::2], weight.view(3, -1)[::2]
        if not name.endswith(("key.bias", "k_lin.bias")):
            torch.testing.assert_close(ours, weight, atol=tolerance, rtol=1e-6, msg=name)


def test_widths_are_few_and_add_at_most_half():
    from tuneyard.models.transformer.graphs import padded_width

    widths = {length: padded_width(length) for length in range(1, 513)}
    assert sorted(set(widths.values())) == [16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
    assert all(length <= width <= max(32, 1.5 * length) for length, width in widths.items())


@pytest.mark.parametrize(
    ("model_type", "kind", "side"),
    [
        ("bert", "classes", "right"),
        ("bert", "pairs", "right"),
        ("bert", "number", "right"),
        ("bert", "multilabel", "right"),
        ("bert", "tags", "right"),
        ("roberta", "classes", "right"),
        ("distilbert", "tags", "right"),
        ("gpt2", "classes", "right"),
        ("gpt2", "classes", "left"),
        ("gpt2", "tags", "left"),
    ],
)
def test_graphs_train_as_the_cpu_does(card, make_trainer, tiny_kin, caplog, model_type, kind, side):
    flags = {"model_name_or_path": tiny_kin(model_type, side), "per_device_eval_batch_size": 7}
    cpu, _ = make_trainer(kind, **flags)
    expected, tested = train(cpu), outputs(cpu)
    trainer = card.trainer(kind, **flags)
    assert_same(train(trainer), expected)
    # 96 and 12 tagged sentences, 192 and 24 texts with several labels, or 160 and 20 texts.
    replays = {"tags": 6 + 2, "multilabel": 11 + 4}.get(kind, 9 + 3)
    assert card.replays == replays + CHECKS > card.captures > 2
    np.testing.assert_allclose(outputs(trainer), tested, rtol=1e-6, atol=1e-3)
    assert caplog.messages == []


def test_graphs_serve_weighted_trials_of_other_models_and_ranks(
    card, make_trainer, tiny_kin, caplog
):
    models = [tiny_kin("bert", "right"), tiny_kin("gpt2", "right")]
    flags = {"choices": {"model_name_or_path": models}, "class_weight": "balanced"}
    configs = [
        CONFIG | {"model_name_or_path": models[at], "lora": rank, "lr": 5e-4}
        for at, rank in [(0, 2), (0, 2), (0, 4), (1, 4)]
    ]
    cpu, _ = make_trainer(per_device_eval_batch_size=7, **flags)
    expected, trainer = [train(cpu, config=config) for config in configs], card.trainer(**flags)
    for config, theirs in zip(configs, expected, strict=True):
        ours = train(trainer, config=config)
        for (scores,), _ in (ours, theirs):
            del scores["rows_per_second"]
        assert_same(ours, theirs)
    # Three of the trials have new graphs, and score once more before their speed is taken.
    assert card.replays == 4 * (9 + 3) + 3 * (CHECKS + 3) and caplog.messages == []


@pytest.mark.parametrize("kind", ["classes", "number"])
def test_a_trial_on_reused_graphs_equals_a_fresh_one(card, kind):
    expected = train(card.trainer(kind))
    reused = card.trainer(kind)
    train(reused, config=CONFIG | {"lr": 1e-2, "weight_decay": 0, "warmup": 0})
    train(reused, config=CONFIG | {"batch_size": 64}, seed=1)
    (diverged,), _ = train(reused, config=CONFIG | {"lr": 1e30})
    assert all(map(math.isnan, diverged.values()))
    captures, replays = card.captures, card.replays
    assert_same(train(reused), expected)
    assert (card.captures, card.replays) == (captures, replays + 12)


def test_too_many_graphs_are_dropped_between_trials(card, monkeypatch):
    trainer = card.trainer()
    expected, captures = train(trainer), card.captures
    monkeypatch.setattr("tuneyard.models.transformer.graphs.MOST_GRAPHS", captures - 1)
    assert_same(train(trainer), expected)
    assert card.captures == 2 * captures


def test_each_replay_draws_new_dropout_masks(card):
    """With one batch and no change to the weights, the masks are all that moves the loss."""
    import torch

    trainer = card.trainer()
    trainer.start({}, 0, 1)
    batch, losses = np.arange(19), []
    trainer.network.train()
    replay = trainer._graphs.replayer(trainer._training_work(), [batch])
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        trainer._totals.zero_()
        replay(batch)
        losses.append(float(trainer._totals[0]))
    assert losses[1] != pytest.approx(losses[0], rel=1e-4)
    assert losses[2] == pytest.approx(losses[0], rel=1e-6)


def test_a_resumed_epoch_equals_an_unbroken_one_with_dropout(card, tmp_path):
    whole = card.trainer()
    train(whole)
    whole.save(tmp_path)
    expected = [whole.train_epoch(2)], whole.snapshot().tensors
    assert_same(train(card.trainer(), [2], load=tmp_path), expected)  # It captures in epoch 2.
    assert_same(train(whole, [2], load=tmp_path), expected)
    whole.load_weights(tmp_path)
    restored = card.trainer(restore=tmp_path)
    assert_same(([whole.train_epoch(1)], whole.snapshot().tensors), train(restored))


def test_a_checkpoint_moves_between_cpu_and_gpu(card, make_trainer, tiny_kin, tmp_path):
    flags = {"model_name_or_path": tiny_kin("bert")}
    cpu, _ = make_trainer(**flags)
    train(cpu)
    cpu.save(tmp_path / "cpu")
    expected = train(cpu, [2], load=tmp_path / "cpu")
    with pytest.MonkeyPatch.context() as patch:
        gpu = Card(card.real, make_trainer, patch).trainer(**flags)
        assert_same(train(gpu, [2], load=tmp_path / "cpu"), expected)
        train(gpu)
        gpu.save(tmp_path / "gpu")
    assert_same(train(cpu, [2], load=tmp_path / "gpu"), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_graphs_learn_in_half_precision(card, monkeypatch, caplog, precision):
    # So high a scale overflows, and the first steps have to be skipped.
    monkeypatch.setattr("tuneyard.models.transformer.optimizer.FIRST_LOSS_SCALE", 2.0**20)
    trainer = card.trainer(precision=precision)
    trainer.start({"lr": 5e-3, "batch_size": 16}, 0, 6)
    assert [trainer.train_epoch(epoch) for epoch in range(1, 7)][-1]["val_accuracy"] > 0.9
    assert card.replays == 6 * 13 + CHECKS and caplog.messages == []
    state = trainer._optimizer.state()
    skipped = 20 - math.log2(state["loss_scale"]) if precision == "fp16" else 0
    assert state["steps"] == 60 - skipped and (skipped > 0) == (precision == "fp16")


@pytest.mark.parametrize(
    ("model", "kind", "precision"),
    [
        (None, "classes", "fp16"),
        (TransformerModel, "classes", "fp16"),
        (TransformerModel, "number", "fp32"),
        (TransformerModel, "tags", "fp32"),
    ],
)
def test_no_step_reads_from_the_device(card, model, kind, precision):
    trainer = card.trainer(kind, model=model, precision=precision)
    with ExitStack() as watch:

        def progress(done, steps):
            if done == 1:
                watch.enter_context(card.no_host_reads())
            elif done == steps:
                watch.close()

        trainer.start(CONFIG, 0, 1)
        assert math.isfinite(trainer.train_epoch(1, progress)["loss"])
    assert bool(card.replays) == (model is None)


def read_a_value(module, inputs, output):
    output.logits.sum().item()


def run_out_of_memory(module, inputs, output):
    import torch

    if len(output.logits) > 10:
        raise torch.OutOfMemoryError


def void_the_capture(module, inputs, output):
    """Waits for an event, which CUDA forbids in a capture and torch does not check."""
    import torch

    if not output.logits.is_cuda:
        pytest.skip("Only CUDA voids a capture.")
    event = torch.cuda.Event()
    event.record()
    event.synchronize()


@pytest.mark.parametrize(
    ("fault", "reason", "retried"),
    [
        (read_a_value, "cannot be captured (called a synchronizing CUDA operation)", False),
        (run_out_of_memory, "more memory than there is", True),
        (void_the_capture, "cannot be captured", False),
    ],
)
def test_a_failed_capture_trains_eagerly_and_says_why(
    card, make_trainer, tiny_kin, caplog, fault, reason, retried
):
    import torch

    flags = {"model_name_or_path": tiny_kin("bert")}
    expected = train(make_trainer(**flags)[0])
    trainer = card.trainer(**flags)
    trainer.start(CONFIG, 0, 2)
    trainer.network.register_forward_hook(fault)
    assert_same(([trainer.train_epoch(1)], trainer.snapshot().tensors), expected)
    assert card.replays == 0
    torch.rand(1, device=trainer.network.device)  # It raises if the generator is still capturing.
    assert_same(train(trainer), expected)
    assert bool(card.replays) == retried
    (said,) = caplog.messages
    assert said.startswith("Training without CUDA graphs") and reason in said


def skip_the_replay(trainer, capture, work, warm_up):
    capture(work, warm_up)
    return lambda: None


def replay_twice(trainer, capture, work, warm_up):
    return capture(lambda: (work(), work()), warm_up)


def keep_the_first_rate(trainer, capture, work, warm_up):
    """As if the rate were a Python number. The loss and the gradients are right."""
    rate = trainer._optimizer.rate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer._optimizer, "rate", rate.clone())
        return capture(work, warm_up)


def lose_the_scores(trainer, capture, work, warm_up):
    """Training is right, and scoring writes to another address."""
    (rows,) = trainer._val
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "logits", spare := rows.logits.clone())
        graph = capture(work, warm_up)
    return lambda: (graph(), spare)


def score_with_the_first_weights(trainer, capture, work, warm_up):
    """As if autocast had cached them. Right after the capture, every answer is right."""
    import torch

    if torch.is_grad_enabled():
        return capture(work, warm_up)
    with pytest.MonkeyPatch.context() as patch:
        head = trainer.network.classifier._parameters
        patch.setitem(head, "weight", stale := torch.nn.Parameter(head["weight"].clone()))
        graph = capture(work, warm_up)
    return lambda: (graph(), stale)


@pytest.mark.parametrize(
    ("wrong", "part"),
    [
        (skip_the_replay, "loss"),
        (replay_twice, "loss"),
        (keep_the_first_rate, "weights"),
        (lose_the_scores, "outputs"),
        (score_with_the_first_weights, "outputs"),
    ],
)
def test_a_capture_that_is_wrong_is_found_out_and_leaves_no_trace(
    card, make_trainer, tiny_kin, caplog, wrong, part
):
    flags = {"model_name_or_path": tiny_kin("bert")}
    expected = train(make_trainer(**flags)[0], [1, 2])
    trainer = card.trainer(**flags)
    card.falsify = partial(wrong, trainer)
    assert_same(train(trainer, [1, 2]), expected)
    replays = card.replays
    assert_same(train(trainer, [1, 2]), expected)
    (said,) = caplog.messages
    assert (
        f"without CUDA graphs, and so slower: a replay differed from an eager step in the {part}"
        in said
    )
    assert card.replays == replays


def test_only_one_row_runs_outside_the_pool_once_a_step_is_trusted(card):
    trainer, sizes = card.trainer(), []
    train(trainer)

    def note_warm_up(capture, work, warm_up):
        hook = trainer.network.register_forward_hook(
            lambda *call: sizes.append(len(call[2].logits))
        )
        warm_up()
        hook.remove()
        return capture(work, warm_up)

    card.falsify = note_warm_up
    train(trainer, config=CONFIG | {"batch_size": 64})
    assert set(sizes) == {1}


@pytest.mark.parametrize(
    ("model_type", "model", "reason"),
    [("bert", TransformerModel, "the model is your own"), ("fnet", None, "padding changes")],
)
def test_a_model_that_a_replay_would_falsify_trains_eagerly(
    card, make_trainer, tiny_kin, caplog, model_type, model, reason
):
    flags = {"model_name_or_path": tiny_kin(model_type), "per_device_eval_batch_size": 7}
    expected = train(make_trainer(**flags)[0])
    assert_same(train(card.trainer(model=model, **flags)), expected)
    (said,) = caplog.messages
    assert reason in said and card.captures == 0
