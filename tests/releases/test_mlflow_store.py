"""An MLflow store as format 1 left it, with its model in a temporary folder that is gone."""

import shutil
from pathlib import Path

import pytest

from tuneyard.store.folder import SearchFolder
from tuneyard.tracking.process import MirrorProcess


@pytest.mark.slow
def test_sync_logs_the_lost_model_again_in_a_lasting_place(tmp_path, monkeypatch):
    from tuneyard.tracking.mirror import connect

    monkeypatch.setattr("mlflow.set_tracking_uri", lambda uri: None)
    folder = SearchFolder(shutil.copytree(Path(__file__).parent / "format1/table", tmp_path / "s"))
    state, uri = folder.read_state(), f"sqlite:///{tmp_path}/mlflow.db"
    client = connect(uri)
    experiment = client.create_experiment("tuneyard", f"{tmp_path}/tmpk3_x9w1q/mlruns/1")
    tags = {
        "tuneyard.search": state.spec.id,
        "tuneyard.winner": f"{state.winner.name}, epoch {state.export.epoch}",
    }
    run = client.create_run(experiment, tags=tags)

    assert MirrorProcess(folder, uri).finish(None) is None
    assert len(list(tmp_path.glob("mlartifacts/**/MLmodel"))) == 1
    assert "tuneyard.model" in client.get_run(run.info.run_id).data.tags
