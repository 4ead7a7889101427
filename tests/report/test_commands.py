"""The report's commands, read back by the program's own parser and planner."""

import random
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from ray import tune
from support.running import SPACES, WALK
from support.simulation import simulate, simulate_confirm

import tuneyard
from tuneyard.cli.arguments import call
from tuneyard.cli.main import run
from tuneyard.core.process import command
from tuneyard.decisions.records import Committed
from tuneyard.engine.plan import plan_new, plan_resume
from tuneyard.report.advice import advise
from tuneyard.report.commands import Commands, new_search
from tuneyard.report.page import charts
from tuneyard.report.review import Review
from tuneyard.report.tables import finalists, leaderboard
from tuneyard.report.verdict import verdict
from tuneyard.spec.space import find_space
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.usefixtures("no_flushing")


def arguments(line):
    return shlex.split(line)[len(shlex.split(command())) :]


@pytest.fixture
def plan(tmp_path_factory):
    """Plans a search, or a pasted command, and writes its folder."""

    def planned(space=None, resume=None, **flags):
        scratch = tmp_path_factory.mktemp("scratch")
        if resume:
            made = plan_resume(SearchFolder.find(resume), None, flags, scratch)
        else:
            made = plan_new(find_space(space), flags, scratch)
        with made.folder.lock():
            made.write()
        return made.folder

    def pasted(line):
        folders = []
        call(lambda *words, **flags: folders.append(planned(*words, **flags)), arguments(line))
        return folders[0]

    planned.pasted = pasted
    return planned


def settled(folder):
    return folder.read_spec().model_dump(exclude={"id", "typed", "mlflow"})


RANGES = [
    *("loguniform(1e-5,0.1)", "quniform(0,1,0.25)", "qloguniform(0.01,1,0.01)", "uniform(-1,1)"),
    *("randint(1,9)", "lograndint(1,99)", "qrandint(2,8,2)", "qrandint(2,8,1)", "qrandn(1,2,0.5)"),
    *("0.12345678901234", "-3", "[1,2.5]"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        *({"lr": text} for text in RANGES),
        {"fault": "it's $HOME", "log": "-x"},
        {"fault": '["a,b","true","None","1",plain]'},
        {"schedule": "grid", "lr": "[0.1,0.2]", "checkpoint_at_end": False},
        {"sampler": "tpe", "metric": "seen/iteration", "mode": "max", "seed": 5, "epochs": 4},
    ],
    ids=str,
)
def test_reproduce_command_plans_the_same_search(plan, flags):
    folder = plan(WALK, **flags)
    assert settled(plan.pasted(new_search(Review.read(folder), "again"))) == settled(folder)


def test_reproduce_command_finds_a_tables_files_from_another_folder(plan, shop_files, monkeypatch):
    shutil.copy(shop_files["data"], "it's <b>.csv")
    sets = f"near={shop_files['val']},far={shop_files['test']}"
    flags = {"data": "it's <b>.csv", "val": sets, "target": "rent,age", "layers": "[8,8]"}
    folder = plan("a", **flags, optimizer="[sgd,adam]")
    line = new_search(Review.read(folder), "again")
    monkeypatch.chdir(folder.path)
    assert settled(plan.pasted(line)) == settled(folder)


def test_reproduce_command_uses_the_kept_copy_of_a_changed_space(plan):
    space = shutil.copytree(SPACES, Path("mine").absolute()) / "walk.py"
    folder = plan(space)
    assert arguments(new_search(Review.read(folder), "again")) == [str(space)]
    (space.parent / "drift.py").write_text("def drift(): return 1")
    assert arguments(new_search(Review.read(folder), "again")) == [str(folder.code / "walk.py")]


def test_a_space_given_as_an_object_is_reproduced_in_python(plan):
    class Mine(tune.Trainable):
        def step(self):
            return {}

    space = tuneyard.SearchSpace(Mine, {"seed": 1, "x": tune.uniform(0, 1)}, metric="val_loss")
    folder = plan(space, trials=3, set={"seed": [1, 2]})
    line = new_search(Review.read(folder), "again")
    again = eval(line.replace("tuneyard.search", "plan"), {"plan": plan, "space": space})
    assert settled(again) == settled(folder)


def advised(folder, word):
    (line,) = [advice.command for advice in advise(Review.read(folder)) if word in advice.title]
    return line


def faster_is_better(task, epoch):
    return 1 / epoch - task.trial.config["lr"]


def test_advice_on_a_grid_extends_the_same_search(plan):
    folder = plan(WALK, schedule="grid", lr="[0.001,0.01,0.1]", stop=2, output="my search")
    simulate(folder, faster_is_better)
    wider, longer = advised(folder, "edge"), advised(folder, "improving")
    assert simulate(plan.pasted(wider), faster_is_better) == 2
    assert folder.read_state().winner.config["lr"] == 0.32
    simulate(plan.pasted(longer), faster_is_better)
    assert folder.read_state().winner.best_epoch == 4


def test_advice_steers_a_range_and_without_last_states_starts_a_new_search(plan):
    flags = {"schedule": "random", "trials": 20, "stop": 2, "checkpoint_at_end": False}
    folder = plan(WALK, **flags, lr="uniform(0.1,0.2)")
    simulate(folder, faster_is_better)
    longer = plan.pasted(advised(folder, "improving"))
    assert settled(longer) == settled(folder) | {"stop": 4, "concurrency": None}
    steer, resume = advised(folder, "edge").split(" && ")
    assert run(arguments(steer)) == 0
    simulate(plan.pasted(resume), faster_is_better)
    state = folder.read_state()
    assert str(state.spec.params["lr"]) == "0.1 to 0.25" and state.winner.config["lr"] > 0.2


def test_a_confirmation_that_picks_another_trial_changes_the_report(plan):
    folder = plan(WALK, schedule="grid", lr="[0.1,0.2,0.3]", stop=1)
    simulate(folder, faster_is_better)
    assert arguments(advised(folder, "Confirm")) == ["confirm", str(folder.path)]

    def alike_but_for_the_last(task, epoch):
        return (task.trial.number == 2) + 0.01 * random.Random(str(task.key)).random()

    simulate_confirm(folder, alike_but_for_the_last, seeds=4)
    review = Review.read(folder)
    assert "tied with" in verdict(review).sentence
    rows = finalists(review.state, review.confirmation).rows
    assert [row.cells[1].text for row in rows] == ["leader", "tied", "behind"]
    first, *others = leaderboard(review.state, False).rows
    assert first.style == "finished" and [row.style for row in others].count("winner") == 1
    leader = charts(review)["finalists"].figure["data"][0]
    assert leader["x"][0] + leader["error_x"]["array"][0] == pytest.approx(
        review.confirmation.leader.interval[1]
    )
    assert arguments(advised(folder, "tied"))[2:] == ["--seeds", "8"]

    commits = [record for record in review.records if isinstance(record, Committed)]
    for commit in commits:  # Trial 0 is the quicker in the search only.
        commit.seconds = 1 if (commit.trial == 1) == bool(commit.repeat) else 9
    assert "trial 1 was the quickest" in advise(replace(review))[-1].text


def test_a_jobs_search_goes_on_in_a_job_and_its_confirmation_does_not(plan):
    folder = plan(WALK, schedule="grid", lr="[0.1,0.2]", stop=2)

    def start(word):
        review = replace(Review.read(folder), on_sagemaker=True)
        (line,) = [advice.command for advice in advise(review) if word in advice.title]
        return arguments(line)[:2]

    simulate(folder, faster_is_better, reports=1)
    assert start("unfinished") == ["sagemaker", "--resume"]
    simulate(folder, faster_is_better)
    simulate_confirm(folder, faster_is_better, reports=1)
    assert start("unfinished") == ["confirm", str(folder.path)]
    simulate_confirm(folder, faster_is_better)
    assert start("improving") == ["sagemaker", "--resume"]


def test_plan_and_commands_reach_a_flag_whose_name_a_hyperparameter_has(capsys):
    Path("named.py").write_text(
        "from tuneyard import SearchSpace\nfrom ray import tune\n"
        "def train(config):\n    return {'loss': config['seed'] * config['trials']}\n"
        "params = {'seed': 1, 'trials': tune.uniform(0, 1)}\n"
        "SPACE = SearchSpace(train, params, metric='loss', trials=2, mlflow='off')"
    )
    assert run(["named.py", "--seed", "4", "--tuneyard_seed", "7", "--debug", "--output", "s"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "--seed is the hyperparameter. For the flag, give --tuneyard_seed" in said
    review = Review.read(SearchFolder.find("s"))
    assert "--tuneyard_seed 7 --set seed=4" in new_search(review, "again")
    more = Commands(review.spec, review.folder).resume({"trials": 3})
    assert run([*shlex.split(more)[1:], "--debug"]) == 0
    assert len(review.folder.read_state().trials) == 3
