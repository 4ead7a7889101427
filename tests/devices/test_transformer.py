import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from devices import second_rank
from devices.recording import Recording, notes
from support.rounding import assert_scores_agree, outputs

from tuneyard.core.family import WorkerContext

pytestmark = pytest.mark.slow

CONFIG = {"lr": 2e-3, "batch_size": 19}


@pytest.fixture
def two_ranks(child, texts, tmp_path_factory):
    """A leader in this process, whose epochs the child follows."""
    from tuneyard.models.transformer import parallel

    process = psutil.Process(child.submit(os.getpid).result())

    def make(kind, host=second_rank.HOST, model=Recording):
        meeting, place = parallel.open_store(host, tmp_path_factory.mktemp("meeting"))
        joined = child.submit(second_rank.join, texts[kind], model, place)
        leader = second_rank.seated(texts[kind], model, 0)
        leader.join(meeting, second_rank.HOST)
        joined.result(60)
        lead = leader.train_epoch

        def train_epoch(epoch):
            followed = child.submit(second_rank.follow)
            # Without this, a failure there would leave the leader waiting.
            followed.add_done_callback(lambda done: done.exception() and process.kill())
            scores = lead(epoch)
            followed.result(60)
            return scores

        leader.train_epoch = train_epoch
        return leader

    yield make
    parallel.leave()


@pytest.fixture
def one_device(texts):
    from tuneyard.models.transformer.trainer import TransformerTrainer

    return lambda kind: TransformerTrainer(WorkerContext(texts[kind], Recording))


def train(trainer, config, epochs, load=None):
    trainer.start(config, 0, 3)
    if load:
        trainer.load(load)
    return [trainer.train_epoch(epoch) for epoch in epochs]


def distance(first, second):
    first, second = first.snapshot().tensors, second.snapshot().tensors
    # Softmax ignores the key bias, so Adam magnifies its gradient of pure rounding error.
    return max(float((first[n] - second[n]).abs().max()) for n in first if "key.bias" not in n)


@pytest.mark.parametrize(
    ("kind", "batch_size", "shares"),
    [
        ("classes", 31, [[3] + [16] * 5, [2] + [15] * 5]),
        ("number", 53, [[1] + [27] * 3, [26] * 3]),
        ("tags", 19, [[1] + [10] * 5, [9] * 5]),
    ],
)
def test_two_ranks_equal_one_device(two_ranks, one_device, tmp_path, kind, batch_size, shares):
    config, two, one = CONFIG | {"batch_size": batch_size}, two_ranks(kind), one_device(kind)
    expected = train(one, config, [1, 2])
    actual = train(two, config | {"log": str(tmp_path)}, [1, 2])
    assert [sorted(rows) for rows in notes(tmp_path, "rows").values()] == [
        sorted(2 * rows) for rows in shares
    ]
    assert_scores_agree(actual, expected, rel=1e-4)
    assert distance(two, one) < 1e-4
    np.testing.assert_allclose(outputs(two), outputs(one), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lora", [0, 4])
def test_two_ranks_write_as_one_device_does(two_ranks, texts, lora):
    from tuneyard.models.transformer.writing.trainer import WritingTrainer

    two, one = two_ranks("chats", model=None), WritingTrainer(WorkerContext(texts["chats"]))
    for config in (CONFIG | {"lora": lora}, CONFIG | {"lora": 2}):
        assert_scores_agree(train(two, config, [1, 2]), train(one, config, [1, 2]), rel=1e-4)
        assert distance(two, one) < 1e-3


def test_a_checkpoint_moves_between_one_device_and_two_ranks(two_ranks, one_device, tmp_path):
    two, one, whole = two_ranks("classes"), one_device("classes"), one_device("classes")
    expected = train(whole, CONFIG, [1, 2, 3])[-1]
    train(one, CONFIG, [1])
    one.save(tmp_path / "one")
    train(two, CONFIG, [2], load=tmp_path / "one")
    two.save(tmp_path / "two")
    assert_scores_agree(train(one, CONFIG, [3], load=tmp_path / "two"), [expected], rel=1e-4)
    assert distance(one, whole) < 1e-4


def test_two_ranks_resume_exactly_with_dropout(two_ranks, tmp_path):
    two, config = two_ranks("classes"), CONFIG | {"dropout": 0.2}
    train(two, config, [1])
    two.save(tmp_path)
    expected = two.train_epoch(2)
    two.load(tmp_path)
    assert two.train_epoch(2) == expected
    train(two, config | {"lr": 0.01}, [1])
    assert train(two, config, [2], load=tmp_path) == [expected]


def test_a_rank_that_runs_out_of_memory_keeps_in_step(two_ranks, one_device, tmp_path):
    two, one = two_ranks("tags"), one_device("tags")
    actual = train(two, CONFIG | {"room": 4, "log": str(tmp_path)}, [1])
    rows = notes(tmp_path, "rows")
    assert (max(rows[0]), sum(rows[0]), sum(rows[1])) == (10, 51, 45) and max(rows[1]) <= 4
    assert_scores_agree(actual, train(one, CONFIG, [1]), rel=1e-4)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"], ids=["in a file", "on a port"])
def test_ranks_that_meet_on_loopback_listen_nowhere_else(two_ranks, host):
    if host not in {each.address for own in psutil.net_if_addrs().values() for each in own}:
        pytest.skip(f"This machine has no {host}.")
    if not any(line.split()[:1] == [host] for line in Path("/etc/hosts").read_text().splitlines()):
        pytest.skip(f"/etc/hosts does not name {host}, so torch would ask a name server.")

    def listening():
        sockets = psutil.Process().net_connections()
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    before = listening()
    leader = two_ranks("classes", host)
    train(leader, CONFIG, [1])
    opened = listening() - before
    assert {address.ip for address in opened} == {"127.0.0.1", host}  # gloo, and the meeting.
