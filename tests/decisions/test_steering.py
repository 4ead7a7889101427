import json
import random
from contextlib import closing

import pytest
from support.simulation import begun, bowl, make_folder, make_spec, outcome, simulate, stretch

from tuneyard.core.domains import Choice, Computed, Range
from tuneyard.core.registry import SAMPLERS
from tuneyard.decisions.controller import Controller
from tuneyard.decisions.records import Committed, Issued, Steered
from tuneyard.decisions.samplers import sampler_of, trial_limit
from tuneyard.decisions.sources import SampledTrials
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import NO_CHANGE, answer
from tuneyard.spec.search_spec import PbtSettings
from tuneyard.store.results import status_json
from tuneyard.store.writing import FolderStore

pytestmark = pytest.mark.usefixtures("no_flushing")

NARROW = {"x": Range(low=0.2, high=0.25)}
LISTED = {"x": Choice(values=[0.1, 0.3, 0.5, 0.7]), "width": Choice(values=[[1], [2], [2, 2]])}
BOTH_ENDS = Range(low=0.1, high=0.7)


class Killed(Exception):
    pass


def steered_run(folder, requests, lines=None):
    """Sends each request once so many commits are in. It is killed after so many `lines`."""
    with closing(FolderStore(folder)) as store:
        state, append, written = folder.read_state(), store.append, []

        def append_or_die(record):
            append(record)
            written.append(record)
            if len(written) == lines:
                raise Killed

        def send_due():
            records = folder.journal_reader().read()
            commits = sum(isinstance(one, Committed) and bool(one.rows) for one in records)
            if (request := requests.get(commits)) and request.request not in state.requests:
                folder.requests.send(request)

        store.append = append_or_die
        controller = Controller(state, store, SampledTrials(state), print)
        send_due()
        controller.begin([])
        while task := controller.next_task():
            while task.key in controller.running:
                epoch = state.find(task.key).epoch
                controller.receive(task.key, stretch(folder, task, epoch, bowl, state.spec.stop))
                send_due()
                controller.poll()
        controller.finish()


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_steered_search_killed_at_any_line_equals_the_unbroken_one(tmp_path, sampler):
    fields = {"params": LISTED} if sampler == "grid" else {}
    values = {"x": Choice(values=[0.3, 0.4, 0.9])} if sampler == "grid" else NARROW
    requests = {
        2: Steered(stop=0),
        5: Steered(add={"x": 0.99}),
        12: Steered(params=values, trials=15),
        16: Steered(params={"width": Choice(values=[[1], [2]])}, add={"x": 0.01, "width": [3]}),
    }
    steered_run(whole := make_folder(tmp_path / "whole", sampler=sampler, **fields), requests)
    assert len(whole.read_state().steering) == 4
    for seed in range(3):
        folder = make_folder(tmp_path / str(seed), sampler=sampler, **fields)
        chance, kills = random.Random(seed), 0
        while not folder.read_state().ended:
            with pytest.raises(Killed):
                steered_run(folder, requests, lines=chance.randint(3, 8))
                raise Killed
            kills += 1
        assert kills > 5 and outcome(folder) == outcome(whole)
        assert len(folder.read_state().requests) == 4


@pytest.mark.parametrize("sampler", ["random", "tpe", "bayes"])
def test_new_trials_keep_to_the_new_values_and_the_earlier_ones_stay(tmp_path, sampler):
    folder = make_folder(tmp_path / "s", sampler=sampler, trials=9, stop=1)
    simulate(folder)
    before = status_json(folder)["trials"]
    with begun(folder) as controller:
        controller.steer(Steered(params=NARROW | {"width": Choice(values=[[2]])}, trials=12))
    simulate(folder)
    state, trials = folder.read_state(), status_json(folder)["trials"]
    assert trials[:9] == before and len(trials) == 12 == len(state.ranked())
    assert all(0.2 <= t["config"]["x"] <= 0.25 and t["config"]["width"] == [2] for t in trials[9:])
    assert state.spec.searched == ["x", "width"]


@pytest.mark.parametrize("sampler", ["tpe", "bayes"])
@pytest.mark.parametrize("best", [0.1, 0.9])
def test_trials_outside_a_moved_range_still_teach_the_sampler(sampler, best):
    unit, chance = Range(low=0, high=1), random.Random(0)
    state = SearchState(make_spec(params={"x": unit, "y": unit}, sampler=sampler))
    for number in range(20):
        config = {"x": chance.random(), "y": chance.random()}
        state.apply(Issued(trial=number, config=config, seed=0))
        row = {"epoch": 1, "val_loss": abs(config["y"] - best)}
        state.apply(Committed(trial=number, rows=[row], ending="stop"))
    state.apply(Steered(params={"x": Range(low=1, high=1.5)}))
    drawn = [sampler_of(state).propose(number) for number in (20, 21, 22)]
    assert all(one["x"] >= 1 and abs(one["y"] - best) < 0.2 for one in drawn)


def test_added_trial_takes_no_listed_points_place_and_those_keep_to_the_new_range(tmp_path):
    points = [{"x": 0.21, "width": [1]}, {"x": 0.22, "width": [2]}, {"x": 0.9, "width": [2, 2]}]
    folder = make_folder(tmp_path / "s", default_point=points[0], portfolio=points, trials=3)
    with begun(folder) as controller:
        controller.next_task()
        controller.steer(Steered(add={"x": 0.5}, params=NARROW))
    simulate(folder)
    first, added, second, third = (one.config for one in folder.read_state().trials.values())
    assert [first, second] == points[:2] and added["x"] == 0.5
    assert third["width"] == [2, 2] and third["x"] in NARROW["x"]


@pytest.mark.parametrize("sampler", ["random", "tpe", "bayes"])
def test_added_value_that_switches_a_range_on_has_it_drawn(tmp_path, sampler):
    params = {"x": NARROW["x"], "kind": Choice(values=["a"]), "y": NARROW["x"]}
    fields = {"params": params, "only_if": {"y": {"kind": ["b"]}}, "trials": 9, "stop": 1}
    simulate(folder := make_folder(tmp_path / "s", sampler=sampler, **fields))
    with begun(folder) as controller:
        controller.steer(Steered(add={"kind": "b"}))
        assert controller.next_task().trial.config["y"] in NARROW["x"]


def test_narrowed_grid_plans_its_earlier_trials_and_the_points_that_are_left(tmp_path):
    folder = make_folder(tmp_path / "s", params=LISTED, sampler="grid", trials=None, stop=1)
    simulate(folder, reports=4)
    with begun(folder) as controller:
        controller.steer(Steered(params={"x": Choice(values=[0.3, 0.7])}))
        assert trial_limit(controller.state) == 3 + 6
    simulate(folder)
    assert len(folder.read_state().trials) == 9


@pytest.mark.parametrize(
    ("fields", "asked", "said"),
    [
        ({}, {"params": {"y": NARROW["x"]}}, "does not set y"),
        ({}, {"add": {"widht": [1]}}, 'Did you mean "width"'),
        ({}, {"stop": 7}, 'no trial "7"'),
        ({}, {"trials": 12}, NO_CHANGE),
        ({}, {"add": {"x": 0.1, "width": [1]}}, "trial 0 has those settings"),
        ({}, {"add": {"x": 0.1, "width": [1]}, "trials": 50}, "Leave it out"),
        ({"params": LISTED, "has_functions": True}, {"params": {"x": BOTH_ENDS}}, "stay within"),
        ({"params": LISTED, "sampler": "grid"}, {"params": NARROW}, "List values"),
        ({"params": {"x": Computed()}}, {"params": NARROW}, "function of the space computes x"),
        ({"has_functions": True}, {"add": {"x": 2}}, "must stay within 0 to 1"),
        ({"only_if": {"x": {"width": [[2]]}}}, {"add": {"x": 0.5}}, "x depends on width"),
        ({"only_if": {"x": {"width": [[9]]}}}, {"params": NARROW}, "holds in no new trial"),
        ({"pbt": PbtSettings(mutations=NARROW)}, {"trials": 20}, "PBT keeps its population"),
    ],
)
def test_refused_request_changes_nothing(fields, asked, said):
    first = Issued(trial=0, config={"x": 0.1, "width": [1]}, seed=0)
    state = SearchState(spec := make_spec(**fields), [first])
    state.apply(line := answer(state, Steered(**asked), running=True))
    assert said in line.refused
    assert state.spec == spec and not state.to_add and not state.steering


def test_request_that_is_cut_short_or_found_again_is_answered_once(tmp_path):
    folder, request = make_folder(tmp_path / "s"), Steered(add={"x": 0.5})
    folder.requests.send(request)
    [file] = folder.path.glob(".tuneyard.requests/*")
    whole = file.read_text()
    file.with_name("0-cut.json").write_text(whole[:40])
    file.with_name("1-wrong.json").write_text(json.dumps({"trials": -1}))
    file.with_name("0-unreadable.json").mkdir()
    with begun(folder) as controller:
        file.write_text(whole)
        controller.poll()
        folder.requests.send(Steered(add={"x": 0.5}))
        controller.poll()
    cut, unreadable, wrong, first, second = folder.read_state().requests.values()
    assert "0-cut.json is cut short" in cut.refused and "no request" in wrong.refused
    assert "cannot read" in unreadable.refused
    assert not first.refused and NO_CHANGE in second.refused
    assert folder.read_state().to_add == [{"x": 0.5}] and not [*file.parent.iterdir()]


def timed(tmp_path, **fields):
    folder, now = make_folder(tmp_path / "s", schedule="random", **fields), [1000]
    state, store = folder.read_state(), FolderStore(folder)
    controller = Controller(state, store, SampledTrials(state), print, clock=lambda: now[0])
    controller.begin([])

    def train(task, seconds):
        now[0] += seconds
        result = stretch(folder, task, state.find(task.key).epoch, bowl, 9)
        return controller.receive(task.key, result)

    return controller, now, train


def test_waiting_spends_no_budget_and_shows_no_trial_as_running(tmp_path):
    controller, now, train = timed(tmp_path, time_budget=30)
    task, folder = controller.next_task(), controller._store._folder
    now[0] += 2
    controller.note_waiting([task.key], search=True, ago=2)
    with folder.lock():
        found = status_json(folder)
    assert found["state"] == "waiting" and found["trials"][0]["state"] == "pending"
    now[0] += 58
    assert controller.deadline_of(task.trial) == now[0] + 30
    controller.note_waiting([], search=False)
    assert train(task, 29) and not train(task, 1)
    assert folder.read_state().seconds == 30 and controller.state.trials[0].ending == "time_budget"


def test_steered_budget_holds_for_the_trials_that_are_running(tmp_path):
    controller, _, train = timed(tmp_path, time_budget=10)
    task = controller.next_task()
    controller.steer(Steered(time_budget=100))
    assert train(task, 20)
    controller.steer(Steered(time_budget=25))
    assert not train(task, 6) and controller.next_task().task == "export"


def test_trial_beyond_the_share_gives_way_at_a_checkpoint_and_the_last_one_at_a_rung(tmp_path):
    controller, _, train = timed(tmp_path)
    controller._scheduler.rungs = [5]
    first, second = controller.next_task(), controller.next_task()
    controller.share = 0
    assert not train(first, 1)
    assert train(second, 1) and train(second, 1) and not train(second, 1)
    assert controller.state.waiting_trials == {0, 1}
    assert controller.next_task().checkpoint.epoch == 2
