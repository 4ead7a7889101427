"""What every objective and every source of trials promises."""

import pytest
from support.simulation import bowl, make_folder, make_spec, simulate

from tuneyard.decisions.objective import Objective
from tuneyard.decisions.selection import shortlist
from tuneyard.decisions.sources import RepeatedFinalists, SampledTrials
from tuneyard.errors import SearchFailed

OBJECTIVES = {"min": (0.1, 0.2), "max": (0.2, 0.1)}
"""By mode: a better score and a worse one."""
SOURCES = {
    "search": SampledTrials,
    "confirmation": lambda state: RepeatedFinalists(state, shortlist(state, top=2, seeds=2)),
}

pytestmark = pytest.mark.usefixtures("no_flushing")


@pytest.mark.parametrize("mode", OBJECTIVES)
def test_objective_orders_rows_and_a_tie_is_no_improvement(mode):
    objective = Objective(make_spec(mode=mode))
    better, worse = (objective.score({"epoch": 1, "val_loss": x}) for x in OBJECTIVES[mode])
    assert objective.cost(better) < objective.cost(worse)
    assert objective.improves(better, worse) and objective.improves(worse, None)
    assert not objective.improves(worse, better) and not objective.improves(better, better)
    assert objective.score({"epoch": 1}) is objective.score({"val_loss": None}) is None


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_choice_is_exported_and_a_second_run_changes_nothing(source, tmp_path):
    folder = make_folder(tmp_path / "s")
    simulate(folder)
    simulate(folder, source=source)
    state = folder.read_state()
    assert (folder.best / "weights").read_text() == str(state.winner.key) == str(state.export.key)
    assert simulate(folder, source=source) == 0
    assert folder.read_state().winner.key == state.winner.key


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_code_that_always_fails_stops_the_run_with_its_error(source, tmp_path):
    def broken(task, epoch):
        raise ValueError("no such file")

    folder = make_folder(tmp_path / "s")
    if source is not SampledTrials:
        simulate(folder, bowl)
    with pytest.raises(SearchFailed, match="no such file"):
        simulate(folder, broken, source=source)
