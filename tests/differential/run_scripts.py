"""Scripts that call `tune.run` and read the analysis that it returns."""

import os

from ray import tune

from differential.harness import script
from differential.trainables import (
    Counter,
    add_up,
    curves,
    flaky,
    follow_curve_and_save,
    grid,
)
from differential.views import (
    Recorder,
    attempt,
    checkpoint_view,
    column,
    folder_view,
    frame_view,
    steady,
)


def analysis_view(analysis, history=True):
    """The view of an ExperimentAnalysis."""
    trials = analysis.trials
    frames = analysis.trial_dataframes if history else {}
    return {
        "best_config": analysis.best_config,
        "best_trial": trials.index(analysis.best_trial),
        "best_result": steady(analysis.best_result),
        "best_checkpoint": attempt(lambda: checkpoint_view(analysis.best_checkpoint)),
        "epochs": [trial.last_result.get("training_iteration") for trial in trials],
        "statuses": [trial.status for trial in trials],
        "last results": [steady(trial.last_result) for trial in trials],
        "last checkpoints": [checkpoint_view(analysis.get_last_checkpoint(t)) for t in trials],
        "histories": [column(frames.get(trial.trial_id), "score") for trial in trials],
        "folders": [folder_view(trial.path) for trial in trials],
    }


@script(quick=True, best_config={"curve": [2, 6, 4]}, best_checkpoint={"state.txt": "2"})
def run_and_its_analysis(api):
    analysis = api.run(
        run_or_experiment=follow_curve_and_save,
        config=curves([1, 9, 3], [2, 6, 4]),
        metric="score",
        mode="max",
        checkpoint_config=tune.CheckpointConfig(num_to_keep=2),
    )
    return analysis_view(analysis) | {
        "results_df": frame_view(analysis.results_df),
        "dataframe": frame_view(analysis.dataframe()),
        "dataframe of the best": frame_view(analysis.dataframe("score", "max")),
        "best ever": analysis.get_best_config(scope="all"),
        "worst": analysis.get_best_config("score", "min"),
        "last of the winner": checkpoint_view(analysis.get_last_checkpoint()),
    }


@script(epochs=[5, 1, 5])
def run_with_old_checkpoint_options_and_a_named_scheduler(api):
    analysis = api.run(
        Counter,
        config={"rate": grid(2, 1, 3)},
        scheduler="async_hyperband",
        stop={"training_iteration": 5},
        checkpoint_freq=2,
        checkpoint_at_end=True,
        keep_checkpoints_num=1,
        checkpoint_score_attr="min-score",
    )
    return analysis_view(analysis)


@script(names=["trial-1", "trial-2"] * 2, cpus=[2.0] * 4)
def run_with_names_and_resources(api):
    def train(config):
        cpus = tune.get_context().get_trial_resources().required_resources["CPU"]
        tune.report({"score": config["x"], "cpus": cpus})

    analysis = api.run(
        train,
        config={"x": grid(1, 2)},
        num_samples=2,
        resources_per_trial={"cpu": 2},
        name="named",
        storage_path=str(api.folder / "store"),
        trial_name_creator=lambda trial: f"trial-{trial.config['x']}",
        trial_dirname_creator=lambda trial: f"folder-{trial.config['x']}-{trial.trial_id}",
        max_concurrent_trials=1,
        reuse_actors=True,
        time_budget_s=600,
        log_to_file=False,
        sync_config=tune.SyncConfig(sync_artifacts=True),
        verbose=1,
        progress_reporter=tune.CLIReporter(),
    )
    trials = analysis.trials
    paths = [os.path.relpath(t.path, api.folder).replace(t.trial_id, "id") for t in trials]
    return analysis_view(analysis) | {
        "names": [str(trial) for trial in trials],
        "cpus": [trial.last_result["cpus"] for trial in trials],
        "paths": paths,
    }


@script(epochs=[1, 1, 1])
def run_with_a_searcher(api):
    searcher = tune.create_searcher("optuna", seed=5)
    space = {"x": tune.uniform(0, 1)}
    return analysis_view(api.run(add_up, config=space, search_alg=searcher, num_samples=3))


@script(raised={"raises": ["TuneError"]}, epochs=[4], statuses=["TERMINATED"])
def run_raises_unless_a_retry_succeeds(api):
    recorder, space = Recorder(), {"fail_at": 3}
    raised = attempt(lambda: len(api.run(flaky(api.folder), config=space, fail_fast=True).trials))
    analysis = api.run(flaky(api.folder), config=space, max_failures=1, callbacks=[recorder])
    return analysis_view(analysis, history=False) | recorder.view() | {"raised": raised}


@script(statuses=[["ERROR"], ["ERROR"], ["TERMINATED"]], starts=[0, 0, 2])
def run_resumes(api):
    train = flaky(api.folder, failures=2)
    same = {"config": {"fail_at": 3}, "name": "again"}
    restart = tune.ResumeConfig(errored=tune.ResumeConfig.ResumeType.RESTART)
    seen = [
        analysis_view(api.run(train, **same, resume="AUTO", raise_on_failed_trial=False), False),
        analysis_view(
            api.run(train, **same, resume_config=restart, raise_on_failed_trial=False), False
        ),
        analysis_view(api.run(train, **same, resume="AUTO+ERRORED"), False),
    ]
    return {
        "statuses": [view["statuses"] for view in seen],
        "starts": [view["best_result"]["start"] for view in seen],
        "runs": seen,
    }


@script(score=32)
def run_starts_from_a_checkpoint(api):
    first = api.run(Counter, config={"rate": 1}, stop={"score": 2}, checkpoint_at_end=True)
    path = first.get_last_checkpoint().path
    second = api.run(Counter, config={"rate": 10}, stop={"score": 30}, restore=path)
    return analysis_view(second) | {"score": second.best_result["score"]}
