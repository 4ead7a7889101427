"""What the journal's records and the adapters do only for searches of format 2."""

from contextlib import closing
from pathlib import Path

from tuneyard.core.family import TrialContext, WorkerContext
from tuneyard.engine.function_adapter import FunctionAdapter
from tuneyard.store.folder import SearchFolder

FOLDER = Path(__file__).parents[1] / "releases/format2/tuner"


def test_last_epochs_report_is_read_from_its_old_field():
    trial = SearchFolder(FOLDER).read_state().trials[0]
    assert trial.reports == {4: {"val_loss": trial.history[-1]["val_loss"]}}


def test_notes_among_the_codes_files_are_read_and_are_not_handed_on(tmp_path):
    context = TrialContext(WorkerContext(tmp_path), 0, seed=0, epochs=6)
    with closing(FunctionAdapter(print, {}, context, str(tmp_path))) as adapter:
        adapter.load(FOLDER / "checkpoints/t0-e4/last", 4)
        adapter.save(tmp_path / "saved")
    assert adapter.notes.keys() >= {"python", "numpy"}
    assert [file.name for file in (tmp_path / "saved").iterdir()] == ["position"]
