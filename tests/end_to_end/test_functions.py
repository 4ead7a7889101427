"""Training functions, as Ray users write them."""

import json
import logging
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import optuna
import pytest
from ray import tune
from support.running import SPACES, status

import tuneyard
from tuneyard.cli.main import run
from tuneyard.engine import function_adapter
from tuneyard.report.curves import best_so_far
from tuneyard.report.review import Review
from tuneyard.store.folder import SearchFolder


def search(function, params=None, **flags):
    space = tuneyard.SearchSpace(function, params, metric="loss", mlflow="off")
    tuneyard.search(space, **{"output": "s", "debug": True} | flags)
    return status("s")["trials"]


def losses(trial):
    return [row["loss"] for row in trial["history"]]


def report_saved(metrics, text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").write_text(text)
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def reports_often(config):
    for count in range(150):
        tune.report({"loss": -count})


def yields(config):
    yield {"loss": 2}
    yield 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda config: 0, [0]),
        (lambda config: np.float32(0.5), [0.5]),
        (lambda config: {"loss": 3, "note": "text"}, [3]),
        (yields, [2, 0]),
        (reports_often, range(0, -150, -1)),
    ],
)
def test_score_is_reported_returned_or_yielded(function, expected):
    (trial,) = search(function)
    assert (trial["state"], losses(trial)) == ("finished", list(expected))


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda config: None, "ended without a score"),
        (lambda config: "good", "returned a str"),
        (lambda config: tune.report({"los": 1}), 'Did you mean "los"'),
        (lambda trial: trial.suggest_float("x", 0, 1), "def suggest\\(trial\\)"),
        (lambda config: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_broken_function_is_explained(function, said):
    with pytest.raises(tuneyard.SearchFailed, match=said):
        search(function)


FOLDS = {"erratic": [5, 1, 9], "steady": [3, 2, 4], "hopeless": [0.5, 20]}


def mean_of_folds(config):
    for fold, loss in enumerate(FOLDS[config["model"]]):
        report_saved({"loss": loss, "fold": f"fold {fold}"}, str(fold))
    if config["model"] == "hopeless":
        raise optuna.TrialPruned
    return {"loss": np.mean(FOLDS[config["model"]]) + 0.5, "note": config["model"].upper()}


@pytest.mark.parametrize("rank", ["best", "last"])
def test_returned_score_is_the_trials_and_a_pruned_trials_fold_does_not_beat_it(rank):
    trials = search(mean_of_folds, {"model": tune.grid_search([*FOLDS])}, rank=rank)
    assert [losses(trial) for trial in trials] == [*FOLDS.values()]
    assert [trial["state"] for trial in trials] == ["finished", "finished", "pruned"]
    best = status("s")["best"]
    assert (best["config"], best["metrics"]) == ({"model": "steady"}, {"loss": 3.5})
    assert Path("s/best/state").read_text() == "2"
    assert [*best_so_far(Review.read(SearchFolder.find("s"))).values()] == [5.5, 3.5]


@pytest.mark.parametrize(
    ("rank", "winner", "state"), [("best", "erratic", "1"), ("last", "steady", "2")]
)
def test_rank_says_which_epoch_counts_and_is_exported(rank, winner, state):
    def train(config):
        for epoch, loss in enumerate(FOLDS[config["model"]]):
            report_saved({"loss": loss}, str(epoch))

    search(train, {"model": tune.grid_search(["erratic", "steady"])}, rank=rank)
    assert status("s")["best"]["config"] == {"model": winner}
    assert Path("s/best/state").read_text() == state


@pytest.mark.parametrize("flags", [{"stop": 3}, {"patience": 2}])
def test_limit_on_epochs_does_not_put_one_fold_in_the_place_of_the_mean(flags):
    folds = {"erratic": [1, 9, 9], "steady": [5, 4, 3.5]}

    def train(config):
        for loss in folds[config["model"]]:
            tune.report({"loss": loss})
        return np.mean(folds[config["model"]])

    search(train, {"model": tune.grid_search([*folds])}, **flags)
    assert status("s")["best"]["metrics"] == {"loss": pytest.approx(12.5 / 3)}


def test_trial_at_its_limit_competes_with_one_that_returned_its_last_score():
    def train(config):
        for epoch in range(1, config["epochs"] + 1):
            report_saved({"loss": 1 / epoch}, str(epoch))
        return 1 / epoch

    trials = search(train, {"epochs": tune.grid_search([2, 9])}, stop=4)
    assert [len(losses(trial)) for trial in trials] == [2, 4]
    assert Path("s/best/state").read_text() == "4"


def test_copy_that_trained_nothing_does_not_win_with_what_it_returns():
    def train(config):
        done = int(Path(saved.path, "state").read_text()) if (saved := tune.get_checkpoint()) else 0
        for epoch in range(done + 1, 3):
            report_saved({"loss": config["x"]}, str(epoch))
        return 0 if done == 2 else config["x"]

    space = {"x": tune.uniform(1, 2)}
    trials = search(train, space, schedule="pbt", trials=4, grace_period=2, stop=9)
    assert len(trials) == 5 and status("s")["best"]["trial"] < 4 and Path("s/best/state").exists()


@pytest.mark.slow
def test_higher_stop_under_rank_last_leaves_no_trial_behind():
    space, flags = SPACES / "walk_function.py", {"schedule": "random", "trials": 4, "debug": True}
    tuneyard.search(space, **flags, rank="last", keep=1, stop=6, output="whole")
    tuneyard.search(space, **flags, rank="last", keep=1, stop=2, output="s")
    tuneyard.search(resume="s", stop=6, debug=True)
    assert status("s")["trials"] == status("whole")["trials"]


def test_function_that_returns_its_best_score_exports_that_epoch():
    def train(config):
        for epoch, loss in enumerate([3, 1.00001, 2]):
            report_saved({"loss": loss}, str(epoch))
        return 1

    search(train)
    assert status("s")["best"]["epoch"] == 2 and Path("s/best/state").read_text() == "1"


def test_texts_and_user_attributes_reach_the_data_frame():
    def suggest(trial):
        trial.set_user_attr(
            "letters", len(trial.suggest_categorical("model", ["steady", "erratic"]))
        )

    space = tuneyard.SearchSpace(mean_of_folds, suggest, metric="loss", mlflow="off")
    frame = tuneyard.search(space, debug=True).dataframe()
    assert frame[["note", "fold", "user_attrs/letters"]].to_numpy().tolist() == [
        ["STEADY", "fold 2", 6],
        ["ERRATIC", "fold 2", 7],
    ]


def test_function_with_further_arguments_is_refused():
    with pytest.raises(tuneyard.InputError, match="with_parameters"):
        search(lambda config, data: 0)


def test_asha_stops_a_function_and_never_restarts_one(tmp_path):
    def train(config):
        with (tmp_path / "calls").open("a") as calls:
            try:
                for epoch in range(1, 10):
                    tune.report({"loss": config["x"] / epoch})
            finally:
                calls.write(f"{config['x']} ")

    trials = search(train, {"x": tune.grid_search([2, 3, 1])}, schedule="asha")
    assert [(one["state"], len(one["history"])) for one in trials] == [
        ("finished", 9),
        ("pruned", 1),
        ("finished", 9),
    ]
    assert (tmp_path / "calls").read_text() == "2 3 1 "


def test_interrupted_function_that_outlasts_its_grace_ends_at_its_next_report(
    monkeypatch, tmp_path
):
    threads = []

    def interrupt(adapter):
        threads.append(adapter._thread)
        raise KeyboardInterrupt

    def train(config):
        while not (tmp_path / "closed").exists():
            time.sleep(0.01)
        for epoch in range(3):
            (tmp_path / "seen").write_text(f"{tune.get_context().get_trial_id()} {epoch}")
            tune.report({"loss": 1})

    monkeypatch.setattr(function_adapter, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(function_adapter.FunctionAdapter, "_next_report", interrupt)
    with pytest.raises(KeyboardInterrupt):
        search(train)
    (tmp_path / "closed").touch()
    threads[0].join(60)
    assert (tmp_path / "seen").read_text() == "trial_0 0"


def test_stopped_generator_can_still_find_its_folder():
    def train(config):
        try:
            yield from range(9)
        finally:
            Path(tune.get_context().get_trial_dir(), "summary.txt").touch()

    search(train, stop=2)
    assert Path("s/trials/trial_0/summary.txt").exists()


def test_function_that_seeds_itself_draws_what_it_draws_anywhere():
    def train(config):
        random.seed(42)
        for _ in range(3):
            tune.report({"loss": random.random()})

    own = random.Random(42)
    assert losses(search(train)[0]) == [own.random() for _ in range(3)]


@pytest.mark.parametrize("saves", [False, True])
def test_function_that_loads_no_checkpoint_starts_again_and_doubles_no_epoch(saves, capsys):
    interrupt = [3]

    def train(config):
        for epoch in range(1, 6):
            if epoch in interrupt:
                raise KeyboardInterrupt
            metrics = {"loss": random.random() + epoch}
            report_saved(metrics, "") if saves else tune.report(metrics)

    with pytest.raises(KeyboardInterrupt):
        search(train, checkpoint_freq=1)
    assert "If it reports none, it starts again" in capsys.readouterr().out
    before = losses(status("s")["trials"][0])
    interrupt.clear()
    after = losses(search(train, resume="s")[0])
    assert after[:2] == before and [int(loss) for loss in after] == [1, 2, 3, 4, 5]
    assert ("does not load tune.get_checkpoint()" in capsys.readouterr().out) == saves


def test_export_is_the_best_epoch_that_was_saved_and_says_so(capsys):
    def train(config):
        for epoch, loss in enumerate([5, 2, 1, 3], 1):
            tune.report({"loss": loss}) if epoch == 3 else report_saved({"loss": loss}, str(epoch))

    search(train)
    assert Path("s/best/state").read_text() == "2" and status("s")["best"]["epoch"] == 3
    assert json.loads(Path("s/best/tuneyard.json").read_text())["weights_epoch"] == 2
    assert "The export holds epoch 2" in capsys.readouterr().out


@pytest.mark.slow
def test_extended_function_search_equals_one_run_at_once_and_confirms():
    space, flags = SPACES / "walk_function.py", {"schedule": "random", "trials": 2, "debug": True}
    tuneyard.search(space, **flags, stop=8, output="whole")
    tuneyard.search(space, **flags, stop=5, output="s")
    tuneyard.search(resume="s", stop=8, debug=True)
    assert status("s")["trials"] == status("whole")["trials"]
    assert run(["confirm", "s", "--seeds", "2", "--debug"]) == 0
    assert len(set(status("s")["confirmation"]["finalists"][0]["scores"])) == 2


@pytest.mark.slow
def test_parameters_resources_context_and_logs_work_from_a_notebook(ray_cluster, capsys):
    def train(config, data):
        import os

        context = tune.get_context()
        print(f"{context.get_trial_name()} of {context.get_experiment_name()} \x1b]0;x\x07")
        os.write(2, b"from native code\n")
        logging.getLogger("mine").warning("from a logger")
        assert Path(context.get_trial_dir()).samefile(".")
        return data.sum() + context.get_trial_resources().required_resources["CPU"]

    wrapped = tune.with_resources(tune.with_parameters(train, data=np.arange(5)), {"cpu": 2})
    assert losses(search(wrapped, debug=False)[0]) == [12]
    assert "1 at a time, each on 2 CPU" in capsys.readouterr().out
    assert run(["logs", "s", "--trial", "0"]) == 0
    said = capsys.readouterr().out
    assert "trial_0 of train \\x1b" in said and "native code" in said and "a logger" in said
    assert run(["logs", "s", "--trial", "7"]) == 2


@pytest.mark.slow
def test_keras_callback_reports_and_saves(ray_cluster):
    def train(config):
        import keras
        from ray.tune.integration.keras import TuneReportCheckpointCallback

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        rows = np.ones((8, 1))
        model.fit(rows, 3 * rows, epochs=3, verbose=0, callbacks=[TuneReportCheckpointCallback()])

    first, second, third = losses(search(train, debug=False)[0])
    assert first > second > third and Path("s/best/model.keras").is_file()


def test_log_grows_across_resumes_and_stays_within_its_limit(capsys):
    def train(config):
        print("first line", "chatter\n" * config["lines"], "last line")
        if interrupt:
            raise KeyboardInterrupt
        return 1

    interrupt = True
    with pytest.raises(KeyboardInterrupt):
        search(train, {"lines": tune.grid_search([1, 300_000])})
    interrupt = False
    search(train, {"lines": tune.grid_search([1, 300_000])}, resume="s")
    assert Path("s/logs/t0.log").read_text().count("first line") == 2
    long = Path("s/logs/t1.log").read_text()
    assert long.startswith("first line") and long.endswith("last line\n")
    assert "left out" in long and len(long) <= 2**20
