"""One transformer trial on several ranks that Ray places, through the command line."""

from pathlib import Path

import psutil
import pytest
from devices.recording import Recording, notes
from support.rounding import assert_scores_agree
from support.running import as_flags, status, tuneyard_run

from tuneyard.core.family import WorkerContext
from tuneyard.decisions.samplers import trial_seed

pytestmark = pytest.mark.slow

SPACE = Path(__file__).with_name("recorded_space.py")
# 160 rows in batches of 31.
SHARES = {0: [3] + [16] * 5, 1: [2] + [15] * 5}


@pytest.fixture
def search(two_nodes, tiny_model, reviews_csv, tmp_path):
    """Runs two trials, one after the other. Rank 1 goes wrong in the second epoch of one."""

    def run(*arguments):
        flags = {"data": reviews_csv, "model_name_or_path": tiny_model, "log": tmp_path}
        flags |= {"address": two_nodes.address, "output": tmp_path / "search", "concurrency": 1}
        tuneyard_run(SPACE, *as_flags(flags), *arguments, env=two_nodes.env)
        return status(tmp_path / "search")["trials"]

    return run


def assert_equals_one_device(trial, data):
    from tuneyard.models.transformer.trainer import TransformerTrainer

    trainer = TransformerTrainer(WorkerContext(data, Recording))
    trainer.start({"lr": 2e-3, "batch_size": 31}, trial_seed(0, trial["trial"]), 2)
    expected = [{"epoch": epoch} | trainer.train_epoch(epoch) for epoch in (1, 2)]
    assert_scores_agree(trial["history"], expected, rel=1e-4)


def test_a_trial_across_two_nodes_equals_one_node_even_if_a_rank_is_lost(search, texts, tmp_path):
    whole, broken = search("--distributed", "--num_nodes=2", "--gpu=0", '--fault=["none","exit"]')
    assert_equals_one_device(whole, texts["classes"])
    assert_equals_one_device(broken, texts["classes"])

    rows, nodes, pids = (notes(tmp_path, name) for name in ("rows", "node", "pid"))
    assert {rank: sorted(sizes[:6]) for rank, sizes in rows.items()} == SHARES
    assert nodes[0][0] != nodes[1][0]
    # One process served 12 batches and 8 of the next trial, and its successor only the last epoch.
    assert pids[1] == [pids[1][0]] * 20 + [pids[1][-1]] * 6 and pids[1][0] != pids[1][-1]
    ranks = [psutil.Process(pid) for pid in {*pids[0], *pids[1]} if psutil.pid_exists(pid)]
    assert psutil.wait_procs(ranks, timeout=30)[1] == []


def test_two_gpus_are_two_ranks_and_an_error_in_one_fails_only_its_trial(search, texts, tmp_path):
    failed, whole = search("--gpu=2", '--fault=["raise","none"]')
    assert failed["state"] == "failed"
    assert "Rank 1" in failed["error"] and "only this rank's rows are bad" in failed["error"]
    assert_equals_one_device(whole, texts["classes"])

    rows, nodes, gpus = (notes(tmp_path, name) for name in ("rows", "node", "gpus"))
    assert {rank: sorted(sizes[-6:]) for rank, sizes in rows.items()} == SHARES
    assert nodes[0][-1] == nodes[1][-1]
    assert sorted(gpus[0][-1].split(",")) == ["0", "1"] and gpus[1][-1] == gpus[0][-1]


def test_a_model_that_writes_spans_two_nodes(two_nodes, tiny_writers, chats_jsonl):
    flags = {"data": chats_jsonl, "model_name_or_path": tiny_writers["chat"], "trials": 1}
    start = ["generate", *as_flags(flags | {"stop": 1, "precision": "fp32", "mlflow": "off"})]
    spread = ["--address", two_nodes.address, "--distributed", "--num_nodes=2", "--gpu=0"]
    tuneyard_run(*start, *spread, "--output", Path("two").resolve(), env=two_nodes.env)
    tuneyard_run(*start, "--debug", "--output", "one")
    two, one = (status(name) for name in ("two", "one"))
    assert_scores_agree(two["trials"][0]["history"], one["trials"][0]["history"], rel=1e-4)
    assert two["best"]["test"]["loss"] == pytest.approx(one["best"]["test"]["loss"], rel=1e-4)
