"""A user's own code keeps its checkpoints and files, and one leaderboard has one program."""

import subprocess
from pathlib import Path

import pytest
from ray import tune
from support.running import FORKED_PYTHON, WALK, status, trial_files, tuneyard_run

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.s3 import place
from tuneyard.spec.space import find_space
from tuneyard.store import trial_files as store

SPACE = """
import tempfile
from pathlib import Path

from ray import tune
from tuneyard import SearchSpace

HERE = Path(__file__).parent
SCALE = 1

def train(config, shift):
    from sibling import OFFSET

    done = 0
    if checkpoint := tune.get_checkpoint():
        done = int(Path(checkpoint.path, "epoch").read_text())  # Loads.
    for epoch in range(done + 1, 4):
        with open(HERE / "ran", "a") as ran, open("epochs.txt", "a") as own:
            ran.write(f"{config['x']}.{epoch} ")
            own.write(f"{epoch} ")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            loss = SCALE * config["x"] / epoch + OFFSET + shift
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))
        # Trains.

GRID = [1, 2]
SPACE = SearchSpace(
    tune.with_parameters(train, shift=0), {"x": tune.grid_search(GRID)}, metric="loss", mlflow="off"
)
"""


def write(*edits):
    text = SPACE
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path("mine.py").write_text(text)


def search(**flags):
    where = {} if "resume" in flags else {"output": "s"}
    return tuneyard.search("mine.py", **{"debug": True} | where | flags)


@pytest.fixture(autouse=True)
def sibling(working_folder):
    Path("sibling.py").write_text("OFFSET = 0")


def states():
    return [trial["state"] for trial in status("s")["trials"]]


def test_failed_trial_keeps_its_checkpoint_through_a_faulty_mend_and_goes_on_after_a_sound_one():
    write(("# Trains.", "assert (config['x'], epoch) != (1, 2), 'no plot'"))
    search()
    assert states() == ["failed", "finished"]
    assert "AssertionError: no plot" in Path("s/logs/t0.log").read_text()

    write(("# Loads.", "; done += missing"))
    search(resume="s")
    assert states() == ["failed", "finished"] and "NameError" in status("s")["trials"][0]["error"]
    assert Path("s/checkpoints/t0-e2/last/epoch").read_text() == "2"

    write()
    assert search(resume="s").best.config == {"x": 1}
    assert Path("ran").read_text() == "1.1 1.2 2.1 2.2 2.3 1.3 "
    assert trial_files("s")["trial_0/epochs.txt"] == b"1 2 3 "


def test_trial_that_starts_afresh_leaves_the_files_of_its_failure():
    def train(config):
        Path("dump").write_text(str(mended))
        assert mended or config["x"] == 2
        return config["x"]

    space = tuneyard.SearchSpace(train, {"x": tune.grid_search([1, 2])}, metric="loss")
    for mended, where in [(False, {"output": "s"}), (True, {"resume": "s"})]:  # noqa: B007
        tuneyard.search(space, **where, mlflow="off", debug=True)
    assert states() == ["finished"] * 2
    dumps = {"trial_0/dump": b"False", "trial_0-2/dump": b"True", "trial_1/dump": b"False"}
    assert trial_files("s") == dumps


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resumed_trial_finds_its_files_as_they_were_at_its_checkpoint(on_s3, request):
    output = f"{request.getfixturevalue('bucket')}/s" if on_s3 else "s"
    stop = "if epoch == 3 and not done: own.close(); raise KeyboardInterrupt"
    write(('own.write(f"{epoch} ")', f'own.write(f"{{epoch}} ")\n            {stop}'))
    for where in ({"output": output}, {"resume": output}):
        with pytest.raises(KeyboardInterrupt):
            search(**where, checkpoint_freq=1)
    search(resume=output)
    assert trial_files(output) == {f"trial_{n}/epochs.txt": b"1 2 3 " for n in (0, 1)}
    assert (place(output) / "interrupted/trial_0-1/epochs.txt").read_bytes() == b"1 2 3 "


@pytest.mark.parametrize("on_s3", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_files_of_a_trial_that_was_killed_before_any_checkpoint_are_set_aside(on_s3, request):
    output = f"{request.getfixturevalue('bucket')}/s" if on_s3 else "s"
    write(("# Trains.", "if (HERE / 'stop').exists(): raise KeyboardInterrupt"))
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        search(output=output)
    Path("stop").unlink()
    search(resume=output)
    assert trial_files(output)["trial_0/epochs.txt"] == b"1 2 3 "
    assert (place(output) / "interrupted/trial_0-1/epochs.txt").read_bytes() == b"1 "


def test_large_folder_is_kept_but_not_copied_and_the_trial_is_told(monkeypatch, capsys):
    monkeypatch.setattr(store, "MOST_BYTES", 3)
    write()
    search()
    assert trial_files("s")["trial_0/epochs.txt"] == b"1 2 3 "
    assert not list(Path("s/checkpoints").glob("*/files"))
    assert "All is kept" in Path("s/logs/t0.log").read_text()
    assert "All is kept" in capsys.readouterr().out


@pytest.mark.slow
def test_tuners_results_on_s3_name_its_files_and_every_checkpoint(bucket):
    write()
    train = find_space("mine.py").trainable
    (result,) = tuneyard.Tuner(
        train,
        param_space={"x": 1},
        run_config=tune.RunConfig(name="s", storage_path=str(bucket)),
        mlflow="off",
        debug=True,
    ).fit()
    assert result.filesystem.open_input_stream(f"{result.path}/epochs.txt").read() == b"1 2 3 "
    assert (place(f"s3://{result.path}") / "progress.csv").exists()
    saved = [Path(one.to_directory(), "epoch").read_text() for one, _ in result.best_checkpoints]
    assert saved == ["1", "2", "3"]


@pytest.mark.slow
def test_workers_that_start_after_an_edit_still_run_the_program_as_it_was(ray_cluster):
    edit = (
        "(HERE / 'sibling.py').write_text('OFFSET = 100'); (HERE / 'mine.py').write_text('1 / 0')"
    )
    die = "if not done and epoch == 2: __import__('os')._exit(1)"
    write(("# Trains.", f"{edit}\n        {die}"))
    search(debug=False, concurrency=1, checkpoint_freq=1)
    assert [trial["history"][-1]["loss"] for trial in status("s")["trials"]] == [1 / 3, 2 / 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (("SCALE = 1", "SCALE = -1"), "mine.py"),
        (("+ OFFSET", ""), "mine.py"),
        (("shift=0", "shift=-1"), "mine.py"),
        (None, "sibling.py"),
    ],
)
def test_resume_with_another_program_is_refused_until_the_copy_is_deleted(edit, name):
    write()
    search()
    write(edit) if edit else Path(name).write_text("OFFSET = 10")
    with pytest.raises(tuneyard.InputError, match=f"{name} has changed since the search began"):
        search(resume="s", x=[1, 2, 3])
    assert len(states()) == 2
    Path("s/code", name).unlink()
    search(resume="s", x=[1, 2, 3])
    assert len(states()) == 3


def test_comments_and_a_longer_grid_are_no_other_program():
    typed = ("SPACE =", "SPACE: SearchSpace ="), ("done = 0", "done = GRID = 0")
    write(*typed)
    search()
    write(*typed, ("# Trains.", "# And so on."), ("[1, 2]", "[1, 2, 3]"))
    search(resume="s")
    assert states() == ["finished"] * 3


def test_function_from_a_notebook_that_has_changed_is_refused():
    def first(config):
        return config["x"]

    def second(config):
        return -config["x"]

    second.__name__, params = "first", {"x": tune.grid_search([1, 2])}
    flags = {"metric": "loss", "mlflow": "off", "debug": True}
    tuneyard.search(tuneyard.SearchSpace(first, params), output="s", **flags)
    with pytest.raises(tuneyard.InputError, match="The trainable has changed"):
        tuneyard.search(tuneyard.SearchSpace(second, params), resume="s", **flags)


def test_script_that_changes_starts_no_more_trials_until_it_is_put_back(capsys):
    Path("train.sh").write_text(original := "echo loss=$1; [ -e edited ] || sh edit")
    Path("edit").write_text("touch edited; echo 'echo loss=0' > new; mv new train.sh")
    flags = ["--x", "[1,2]", "--metric", "loss", "--mlflow", "off", "--debug"]
    Path("run.sh").write_text("sh train.sh $1")
    assert run(["script", "sh run.sh {x}", *flags, "--output", "s"]) == 1
    assert run(["script", "sh run.sh {x}", *flags, "--resume", "s"]) == 2
    assert capsys.readouterr().err.count("train.sh has changed") == 2
    assert states() == ["finished", "pending"] and Path("s/code/train.sh").read_text() == original
    Path("s/code/train.sh").replace("train.sh")
    assert run(["--resume", "s", "--debug"]) == 0
    assert [trial["history"][0]["loss"] for trial in status("s")["trials"]] == [1, 2]


@pytest.mark.slow
def test_credentials_in_a_scripts_variables_reach_the_trials_but_not_the_folder(monkeypatch):
    hub, key = "hf_" + "x7" * 17, "first-key-0123456789"
    monkeypatch.setenv("SHOP_API_KEY", key)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    Path("train.py").write_text(
        f"import os, tuneyard\nfrom ray import tune\nHUB = {hub!r}\n"
        "HEADERS = {'auth': 'Bearer ' + os.environ['SHOP_API_KEY'], 'rest': 'é' * 100_000}\n"
        "def train(config):\n"
        "    tune.report({'loss': len(HEADERS['auth']), 'hub': len(HUB or '')})\n"
        "tuneyard.Tuner(train, param_space={'x': tune.uniform(0, 1)}, output='s', debug=True,\n"
        "    mlflow='off', tune_config=tune.TuneConfig(metric='loss', mode='min')).fit()\n"
    )
    subprocess.run([*FORKED_PYTHON, "train.py"], check=True, capture_output=True)
    stored = b"".join(file.read_bytes() for file in Path("s").rglob("*") if file.is_file())
    assert hub.encode() not in stored and key.encode() not in stored

    monkeypatch.setenv("SHOP_API_KEY", "a-shorter-key")
    said = tuneyard_run("--resume", "s", "--trials", 2, "--debug").stderr
    assert "set HF_TOKEN" in said
    rows = [one["history"][0] for one in status("s")["trials"]]
    assert [(row["loss"], row["hub"]) for row in rows] == [(7 + 20, 37), (7 + 13, 0)]


def test_a_credential_that_would_be_stored_is_refused_but_an_older_search_goes_on(monkeypatch):
    key, quiet = "first-key-0123456789", {"debug": True, "mlflow": "off", "trials": 1, "stop": 1}
    tuneyard.search(WALK, log=key, output="old", **quiet)
    monkeypatch.setenv("SHOP_API_KEY", key)
    script = {"command": f"echo {{lr}} --key={key}", "lr": 0.1, "metric": "loss"}
    for space, flags in [(WALK, {"log": key}), ("script", script)]:
        with pytest.raises(tuneyard.InputError, match="<credential SHOP_API_KEY>") as refusal:
            tuneyard.search(space, **flags, output="new", **quiet)
        assert key not in str(refusal.value) and not Path("new").exists()
    assert len(tuneyard.search(resume="old", trials=2, debug=True).dataframe()) == 2


@pytest.mark.slow
def test_credentials_in_a_param_space_reach_the_trials_but_no_file(monkeypatch, tmp_path, capsys):
    def train(config):
        tune.report({"loss": len(config["auth"]["header"])})

    def space(key):
        monkeypatch.setenv("SHOP_API_KEY", key)
        return {"x": tune.uniform(0, 1), "auth": {"header": f"Bearer {key}"}}

    keys = ["first-key-0123456789", "a-renewed-key-0123456789"]
    flags = {"debug": True, "mlflow": f"sqlite:///{tmp_path}/mlflow.db", "output": "s"}
    ranking = tune.TuneConfig(metric="loss", mode="min")
    first = tuneyard.Tuner(train, param_space=space(keys[0]), tune_config=ranking, **flags).fit()
    assert first[0].config["auth"] == {"header": f"Bearer {keys[0]}"}
    more = tuneyard.Tuner.restore("s", train, param_space=space(keys[1]), trials=2, debug=True)
    assert [result.metrics["loss"] for result in more.fit()] == [7 + 20, 7 + 24]
    edited = space(keys[1]) | {"auth": {"header": f"Basic {keys[1]}"}}
    with pytest.raises(tuneyard.InputError, match="other values of auth/header"):
        tuneyard.Tuner.restore("s", train, param_space=edited, debug=True)

    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    everything = stored.decode("latin-1") + capsys.readouterr().out
    assert not any(key in everything for key in keys)
    assert "Bearer <credential SHOP_API_KEY>" in Path("s/trials/trial_0/params.json").read_text()
