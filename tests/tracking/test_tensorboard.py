"""Event files, as TensorBoard itself reads them."""

from pathlib import Path

import pytest
from support.running import WALK, status
from support.simulation import make_folder, simulate

import tuneyard
from tuneyard.core.s3 import local_copy, place
from tuneyard.tracking.tensorboard import EventFiles

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_flushing")]


def assert_shown(folder):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    runs = EventMultiplexer(purge_orphaned_data=False)
    runs.AddRunsFromDirectory(str(local_copy(place(folder) / "tensorboard"))).Reload()
    trials = {f"trial_{trial['trial']}": trial for trial in status(folder)["trials"]}
    assert runs.Runs().keys() == trials.keys()
    for name, trial in trials.items():
        points = [(point.step, point.value) for point in runs.Scalars(name, "val_loss")]
        assert points == [
            (row["epoch"], pytest.approx(row["val_loss"])) for row in trial["history"]
        ]
        (start,) = runs.PluginRunToTagToContent("hparams")[name].values()
        settings, first = parse_session_start_info_plugin_data(start).hparams, [*trial["config"]][0]
        assert set(settings) == set(trial["config"])
        assert settings[first].number_value == trial["config"][first]


def test_an_extended_search_has_each_point_once():
    tuneyard.search(WALK, tensorboard=True, trials=3, stop=3, debug=True, output="s")
    tuneyard.search(resume="s", trials=4, stop=6, debug=True)
    assert_shown("s")


@pytest.mark.parametrize("on_s3", [False, True])
def test_files_follow_a_search_through_kills_and_a_damaged_checkpoint(request, on_s3):
    where = place(f"{request.getfixturevalue('bucket')}/s" if on_s3 else Path("s"))
    files = EventFiles(folder := make_folder(where, trials=2))
    simulate(folder, reports=3)
    files.update()
    newest = folder.read_state().trials[0].checkpoints[-1]
    folder.checkpoints.remove(newest.name)
    simulate(folder, reports=3)
    files.update()
    simulate(folder)
    files.update()
    assert_shown(str(where))
