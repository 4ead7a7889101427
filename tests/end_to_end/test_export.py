"""Any trial as a model: from its checkpoint, or trained again."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from ray import tune
from support.nodes import kill_families
from support.running import SPACES, WALK, program, status, tuneyard_run

import tuneyard
from tuneyard.cli.main import run
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

QUICK = {"debug": True, "mlflow": "off", "output": "s"}
SAME = "Trained again, it reached the same score"


def listed(trial, metric="val_loss"):
    """The row by which the leaderboard ranks a trial."""
    found = status("s")["trials"][trial]
    return min(found["history"][found.get("inherited", 0) :], key=lambda row: row[metric])


def weights(folder):
    return (Path(folder) / "position").read_text()


@pytest.mark.parametrize("model", ["trees", "network", "transformer"])
def test_member_of_the_front_has_its_score_with_and_without_its_checkpoint(
    model, shop_files, request, capsys
):
    target, val = "band", shop_files["val"]
    flags = shop_files | {"target": target, "drop": "rent", "stop": 6, "trials": 4}
    if model == "trees":
        space, flags = "auto", flags | {"family": "lightgbm"}
    elif model == "network":
        space, flags = "table", flags | {"layers": [[4], [64, 64]], "dropout": 0.2, "lr": 0.01}
        flags["backend"] = "tensorflow"  # That of the other tests in this process.
    else:
        rows = pd.read_csv(request.getfixturevalue("reviews_csv"))
        rows[:-60].to_csv("train.csv", index=False)
        rows[-60:].to_csv(val := "val.csv", index=False)
        models = [str(request.getfixturevalue(name)) for name in ("tiny_model", "tiny_decoder")]
        flags = {"data": "train.csv", "val": val, "model_name_or_path": ",".join(models)}
        space, target = "text", "label"
        flags |= {"stop": 2, "lr": 0.002, "schedule": "grid"}
    # One of the two directions of size makes a front of several, whichever model is better.
    for mode in ("min,min", "min,max"):
        shutil.rmtree("s", ignore_errors=True)
        tuneyard.search(space, metric="val_loss,parameters", mode=mode, **flags, **QUICK)
        if len(front := status("s")["pareto"]) > 1:
            break
    member, said = front[1], capsys.readouterr().out
    for trial in front:
        assert f"export s --trial {trial} --output s-trial{trial}\n" in said
        assert f"--trial {trial}</span>" in Path("s/report.html").read_text()

    before = storage.contents(Path("s"))
    assert run(["export", "s", "--trial", str(member), "--output", "kept", "--debug"]) == 0
    assert "as on the leaderboard" in capsys.readouterr().out
    assert storage.contents(Path("s")) == before
    shutil.rmtree("s/checkpoints")
    assert (
        SAME in tuneyard_run("export", "s", "--trial", member, "--output=again", "--debug").stdout
    )

    for folder in ("kept", "again"):
        tuneyard_run("predict", folder, "--data", val, "--output=p.csv", "--probabilities")
        rows = pd.read_csv("p.csv")
        right = [row[f"probability_{row[target]}"] for _, row in rows.iterrows()]
        assert -np.log(right).mean() == pytest.approx(listed(member)["val_loss"], rel=2e-3)
        assert not Path(folder, ".unfinished").exists()


def test_trial_that_was_pruned_inside_an_epoch_is_trained_again_to_there(
    chats_jsonl, tiny_writers, capsys
):
    flags = {"data": chats_jsonl, "model_name_or_path": tiny_writers["chat"], "eval_every": 12}
    tuneyard.search("generate", **flags, stop=1, trials=4, keep=1, **QUICK)
    pruned = next(one["trial"] for one in status("s")["trials"] if one["state"] == "pruned")
    assert tuneyard.export("s", pruned, "out", debug=True).epoch == listed(pruned)["epoch"] < 1
    assert SAME in capsys.readouterr().out


def test_trial_that_began_from_restored_weights_begins_from_them_again(shop_files, capsys):
    flags = shop_files | {"target": "rent", "drop": "band", "trials": 2, "stop": 2} | QUICK
    flags["backend"] = "tensorflow"  # That of the other tests in this process.
    tuneyard.search("table", **flags | {"output": "first"})
    tuneyard.search("table", restore="first", **flags)
    for checkpoint in Path("s/checkpoints").glob("t1-*"):
        shutil.rmtree(checkpoint)
    tuneyard.export("s", 1, "out", debug=True)
    assert SAME in capsys.readouterr().out


@pytest.mark.parametrize("code", ["class", "function", "script"])
@pytest.mark.parametrize("schedule", ["asha", "pbt"])
def test_own_code_is_trained_again_to_the_weights_that_it_had(code, schedule, capsys):
    flags = {"schedule": schedule, "trials": 4, "stop": 6, "keep": 100, "grace_period": 2}
    space = SPACES / ("walk_function.py" if code == "function" else "walk.py")
    if code == "script":
        line = f"{sys.executable} {SPACES}/walk_script.py {{lr}} {{seed}} {{checkpoint}} . '' 0.3"
        space = "script"
        flags |= {"command": line, "lr": "loguniform(0.003,0.3)", "metric": "val_loss"}
    tuneyard.search(space, **flags, **QUICK)
    trials = status("s")["trials"]
    unusual = [one for one in trials if one.get("inherited", one["state"] == "pruned")]
    numbers = [0, unusual[-1]["trial"]]
    kept = [tuneyard.export("s", trial, f"kept{trial}") for trial in numbers]
    shutil.rmtree("s/checkpoints")
    for trial, first in zip(numbers, kept, strict=True):
        capsys.readouterr()
        again = tuneyard.export("s", trial, f"again{trial}", debug=True)
        assert SAME in capsys.readouterr().out
        assert again == first and again.metrics["val_loss"] == listed(trial)["val_loss"]
        assert weights(f"again{trial}") == weights(f"kept{trial}")


@pytest.mark.usefixtures("ray_cluster")
def test_killed_export_goes_on_while_its_search_is_held(tmp_path):
    log = tmp_path / "log"
    flags = {"trials": 2, "schedule": "random", "stop": 12, "checkpoint_freq": 1, "rank": "last"}
    tuneyard.search(WALK, log=str(log), pause=0.03, **flags, **QUICK)
    tuneyard.export("s", 1, "kept")
    shutil.rmtree("s/checkpoints")
    log.write_text("")
    command = ["export", "s", "--trial", "1", "--output", "out"]
    with subprocess.Popen(program(*command, "--debug"), stdout=subprocess.DEVNULL) as process:
        while "trial_1 5" not in log.read_text():
            assert process.poll() is None
            time.sleep(0.005)
        kill_families([psutil.Process(process.pid)])
    assert [path.name for path in Path("out").iterdir()] == [".unfinished"]
    with pytest.raises(tuneyard.InputError, match="another trial's unfinished export"):
        tuneyard.export("s", 0, "out")

    with SearchFolder(tmp_path / "s").lock():
        assert run(command) == 0
    epochs = Counter(log.read_text().splitlines())
    assert len(epochs) == 12 and epochs.total() <= 13
    assert weights("out") == weights("kept")


def test_damaged_checkpoint_is_trained_again_and_another_score_is_reported(capsys):
    def unseeded(config):
        Path("saved").mkdir(exist_ok=True)
        Path("saved/position").write_text(str(score := time.time() % 1))
        tune.report({"val_loss": score}, checkpoint=tune.Checkpoint.from_directory("saved"))

    space = tuneyard.SearchSpace(trainable=unseeded, params={"x": tune.uniform(0, 1)})
    tuneyard.search(space, metric="val_loss", trials=2, **QUICK)
    assert "tuneyard.export('s', " in capsys.readouterr().out
    with pytest.raises(tuneyard.InputError, match=r"call tuneyard.export\('s', 1, 'out', space\)"):
        tuneyard.export("s", 1, "out")
    Path("s/checkpoints/t1-e1/best/position").write_text("0")
    score = tuneyard.export("s", 1, "out", space).metrics["val_loss"]
    assert float(weights("out")) == score
    theirs = listed(1)["val_loss"]
    assert f"val_loss {score:.7g}, where the leaderboard has val_loss {theirs:.7g}" in (
        capsys.readouterr().out
    )


def test_what_cannot_be_exported_is_refused_and_nothing_changes():
    tuneyard.search(WALK, fault=["none", "raise"], lr=0.1, schedule="grid", stop=4, **QUICK)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    before = storage.contents(Path())
    for trial, output, message in [
        (7, "out", 'There is no trial "7"'),
        (1, "out", "Trial 1 has failed, so it has no model"),
        (0, "mine", "mine is not empty"),
        (0, "s", "s is not empty"),
        (0, "s/checkpoints/more", "part of the search"),
    ]:
        with pytest.raises(tuneyard.InputError, match=message):
            tuneyard.export("s", trial, output)
    with pytest.raises(tuneyard.InputError, match="no flag --lr"):
        tuneyard.export("s", 0, "out", lr=1)
    assert storage.contents(Path()) == before


@pytest.mark.parametrize("name", ["format1/table", "format2/auto", "format2/table"])
def test_trial_of_a_released_folder_is_exported(name):
    shutil.copytree(Path(__file__).parents[1] / "releases" / name, "s")
    tuneyard_run("export", "s", "--trial", "1", "--output", "out", "--debug")
    about = json.loads(Path("out/tuneyard.json").read_text())
    assert about["metrics"]["val_loss"] == pytest.approx(listed(1)["val_loss"], rel=1e-3)
    assert about["trial"] == 1
