import shutil
import socket

import pytest
from support.running import WALK, assert_mirrored, mlflow_runs, status
from support.s3 import relay
from support.simulation import make_folder, simulate

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.domains import Choice, Range
from tuneyard.spec.search_spec import PbtSettings
from tuneyard.tracking.process import MirrorProcess

pytestmark = pytest.mark.slow


def test_two_searches_start_at_once_on_one_fresh_store(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    params = {
        "x": Range(low=0, high=1),
        "größe (m²)": Choice(values=[1]),
        "größe [m²]": Choice(values=[2]),
    }
    finished = make_folder(tmp_path / "a", id="a", trials=3, params=params)
    interrupted = make_folder(tmp_path / "b", id="b", schedule="random", stop=1500)
    simulate(finished)
    simulate(interrupted, reports=600)
    (finished.best / "tuneyard.json").write_text('{"kind": "plain"}')
    mirrors = [MirrorProcess(folder, uri) for folder in (finished, interrupted)]
    assert [mirror.finish(None) for mirror in mirrors] == [None, None]
    assert_mirrored(uri, finished.path)
    assert assert_mirrored(uri, interrupted.path).info.status == "KILLED"


@pytest.mark.parametrize("server", ["dead", "silent"])
def test_bad_server_does_not_fail_a_search_and_sync_fills_the_gaps(server, tmp_path, capsys):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server == "silent":
            listener.listen()
        bad = f"http://127.0.0.1:{listener.getsockname()[1]}"
        tuneyard.search(WALK, trials=3, mlflow=bad, debug=True, output="s")
    assert status("s")["state"] == "finished"
    assert "sync s" in capsys.readouterr().out
    if server == "silent":
        return

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert run(["sync", "s", "--mlflow", uri]) == 0
    shutil.move("s", "moved")
    assert run(["sync", "moved", "--mlflow", uri]) == 0
    assert_mirrored(uri, "moved")
    parent, _, client = mlflow_runs(uri, "moved")
    assert "best/position" in [
        file.path for file in client.list_artifacts(parent.info.run_id, "best")
    ]


def test_busy_server_is_asked_again(tmp_path):
    statuses, asked = [429, 503, 403], []

    def refuse(path):
        asked.append(path)
        return statuses.pop(0)

    with relay(None, refuse) as address:
        problem = MirrorProcess(make_folder(tmp_path / "s"), address).finish(None)
    assert len(asked) == 3 and len(set(asked)) == 1 and "403" in problem


def test_each_epoch_of_a_resumed_pbt_search_is_logged_once(tmp_path, no_flushing):
    uri, pbt = f"sqlite:///{tmp_path}/mlflow.db", PbtSettings(mutations={"x": Range(low=0, high=1)})
    folder = make_folder(tmp_path / "s", schedule="pbt", pbt=pbt, trials=4, grace_period=2, stop=6)
    simulate(folder, reports=5)  # The first copy exists, and has not trained.
    assert MirrorProcess(folder, uri).finish(None) is None
    simulate(folder)
    (folder.best / "tuneyard.json").write_text('{"kind": "function"}')
    assert MirrorProcess(folder, uri).finish(None) is None

    _, runs, client = mlflow_runs(uri, folder.path)
    trials = folder.read_state().trials.values()
    assert [trial.inherited for trial in trials] == [0, 0, 0, 0, 2, 4]
    for logged, trial in zip(runs, trials, strict=True):
        steps = [point.step for point in client.get_metric_history(logged.info.run_id, "val_loss")]
        assert sorted(steps) == list(range(trial.inherited + 1, trial.epoch + 1))
        assert logged.info.status == "FINISHED"
        for name in ("parent", "replaced_by"):
            assert logged.data.tags.get(f"tuneyard.{name}", "None") == str(getattr(trial, name))
