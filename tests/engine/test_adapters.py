"""What every adapter promises. Keras and transformers are in tests/trainables."""

import json
import sys
from contextlib import ExitStack, closing

import pytest
from support.running import SPACES

from tuneyard.core.family import SavedTrial, TrialContext, WorkerContext
from tuneyard.core.script import Script
from tuneyard.engine import ray_compat
from tuneyard.engine.adapters import ModelAdapter
from tuneyard.engine.results import as_row
from tuneyard.engine.workspace import adapter_for
from tuneyard.spec.space import find_space

SCRIPT = [
    sys.executable,
    str(SPACES / "walk_script.py"),
    "{lr}",
    "{seed}",
    "{checkpoint}",
    "{trial_dir}",
    "",
    "0.2",
]
CASES = {
    "class": ("walk.py", {"lr": 0.1, "fault": "none", "log": "", "pause": 0}),
    "model": ("toy_family.py", {"rate": 0.3}),
    "function": ("walk_function.py", {"lr": 0.1, "log": "", "pause": 0}),
    "script that saves first": (Script(SCRIPT, SPACES), {"lr": 0.1}),
    "script that prints first": (Script([*SCRIPT, "print first"], SPACES), {"lr": 0.1}),
}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] * ("script" in name)) for name in CASES]
)
def new_adapter(request, tmp_path):
    """As in a worker, each is closed before the next is made."""
    code, config = CASES[request.param]
    code = find_space(SPACES / code).trainable if isinstance(code, str) else code
    (tmp_path / "rows.csv").write_text("y\n1\n3\n")

    def make():
        earlier.close()
        context = TrialContext(WorkerContext(tmp_path), 0, seed=5, epochs=4)
        adapter = adapter_for(code)(code, config, context, str(tmp_path))
        return earlier.enter_context(closing(adapter))

    with ray_compat.loopback_only(), ExitStack() as earlier:
        yield make


def rows(adapter, *epochs):
    return [as_row(adapter.train(epoch, lambda done, total: None), epoch) for epoch in epochs]


def folders(tmp_path, *names):
    for name in names:
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in names]


def test_second_trial_with_the_same_seed_equals_the_first(new_adapter):
    first = rows(new_adapter(), 1, 2, 3)
    assert first == rows(new_adapter(), 1, 2, 3)
    assert [row["epoch"] for row in first] == [1, 2, 3] and first[0] != first[1] | {"epoch": 1}


def test_loaded_trial_goes_on_as_an_unbroken_one(new_adapter, tmp_path):
    (saved,) = folders(tmp_path, "saved")
    rows(first := new_adapter(), 1, 2)
    assert first.checkpoint_epoch(2) == 2
    first.save(saved)
    notes, unbroken = json.dumps(first.notes, default=lambda one: one.tolist()), rows(first, 3, 4)
    second = new_adapter()
    second.notes = json.loads(notes)
    second.load(saved, 2)
    assert rows(second, 3, 4) == unbroken


def test_export_holds_the_best_epoch_and_not_the_last(new_adapter, tmp_path):
    kept, best, exported, early = folders(tmp_path, "kept", "best", "exported", "early")
    rows(adapter := new_adapter(), 1, 2)
    adapter.save(early)
    adapter.keep_best(kept)
    rows(adapter, 3, 4)
    adapter.write_best(kept, best)
    if isinstance(adapter := new_adapter(), ModelAdapter):
        adapter.trainer.finish([SavedTrial(0, {}, 0, 1, best)], exported, None)
    else:
        exported = best
    files = [
        {file.name: file.read_bytes() for file in each.glob("[!.]*")} for each in (exported, early)
    ]
    assert files[0] == files[1] != {}


def test_only_code_that_is_known_to_load_its_checkpoints_may_be_paused(new_adapter, request):
    adapter = new_adapter()
    adapter.train(1, lambda batch, batches: None)
    assert adapter.loads_checkpoints() == ("script" not in request.node.callspec.id)
