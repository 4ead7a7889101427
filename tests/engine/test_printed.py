"""Metrics, as programs print them."""

import io
import math

import pytest

from tuneyard.engine.faults import TrialFault
from tuneyard.engine.printed import EpochReader, shown_lines


def epochs(*lines):
    reader = EpochReader("loss")
    return [epoch for line in lines if (epoch := reader.read(line))]


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("epoch=3 loss=1.5e-3, val/acc=.9.", {"epoch": 3, "loss": 0.0015, "val/acc": 0.9}),
        ("loss=0.5,acc=0.25", {"loss": 0.5, "acc": 0.25}),
        (
            '{"loss": 2, "eval": {"f1": 0.5, "note": "x"}}',
            {"loss": 2, "eval/f1": 0.5, "eval/note": "x"},
        ),
        ("loss=-inf", {"loss": -math.inf}),
        ("loss=4 version=1.2.3 size=12MB mode=info --lr=0.1", {"loss": 4}),
        ("loss=4 again loss=4.0", {"loss": 4}),
        ("loss=0.25 100/100", {"loss": 0.25}),
        ("loss=7 120/400", {"loss": 7}),
        ("{'loss': '0.1', 'epoch': '1'}", {"loss": 0.1, "epoch": 1}),
        ("{'loss': np.float64(0.1), 'lr': 5e-05}", {"loss": 0.1, "lr": 5e-5}),
        ("10/10 ━━━━ 0s 2ms/step - loss: 0.3 - val_loss: 0.4", {"loss": 0.3, "val_loss": 0.4}),
        ("Epoch: 1/10, loss = 2", {"loss": 2}),
        ("train_loss=1 loss: improved [1, 2]", None),
        ("loss: information", None),
        ("saved loss=0.50_e3.pt and loss=0.50.ckpt", None),
        ("loss=12 100 steps", {"loss": 12}),
    ],
)
def test_line_is_read(line, metrics):
    assert epochs(line) == ([metrics] if metrics else [])


@pytest.mark.parametrize(
    "line",
    [
        *(
            "loss=1,234.5",
            "loss=0,75",
            "loss=45/50",
            "loss=1 234.5",
            "loss=1'234",
            "loss=1_000",
            "loss=1.5×10^-3",
        ),
        *("loss=1.2.3", "loss=12k", "loss: 1:30", "loss=3-4", "loss=1e", "{'loss': '1,5'}"),
        *("val loss=3.0 train loss=0.9", "{'train': {'loss': 1}, 'val': {'loss': 2}}"),
        '{"loss": 1, "loss": 2}',
    ],
)
def test_score_that_cannot_be_read_whole_is_refused_with_its_line(line):
    with pytest.raises(TrialFault) as refusal:
        epochs(line)
    assert str(refusal.value).endswith(line)


def test_other_name_with_two_values_is_left_out_with_a_warning(caplog):
    assert epochs("train acc=0.9 val acc=0.5 loss=1") == [{"loss": 1}]
    assert "acc has several values" in caplog.text


def test_prose_is_no_report_once_the_program_has_used_a_plain_form():
    assert epochs("workers: 4", "loss=2", "test loss: 0.1", "loss=1") == [{"loss": 2}, {"loss": 1}]


def test_score_that_a_progress_bar_has_shown_counts_once_and_another_is_refused():
    assert epochs("loss: 0.6123", "loss=0.61234", "loss: 0.5", "best loss=0.5") == [
        {"loss": 0.6123},
        {"loss": 0.5},
    ]
    with pytest.raises(TrialFault, match="two forms.*\nbatch 9 loss: 0.01\nepoch=0 loss=0.5$"):
        epochs("batch 9 loss: 0.01", "epoch=0 loss=0.5")
    assert EpochReader("loss", reads_prose=False).read("loss: 0.01") is None


def test_trainers_logs_join_the_evaluation_that_follows_them():
    assert epochs("{'grad_norm': '2'}", "{'loss': '1'}") == [{"grad_norm": 2, "loss": 1}]


def test_only_the_end_of_a_progress_bar_counts_however_long_its_line():
    bar = "".join(f"\r\x1b[1m{step}\x1b[0m loss=11.2345" for step in range(20_000))
    long = "x" * 2**20 + " loss=123456"
    lines = shown_lines(io.BytesIO(f"{bar}\r\r\n\n{long}".encode()))
    assert epochs(*lines) == [{"loss": 11.2345}, {"loss": 123456}]
