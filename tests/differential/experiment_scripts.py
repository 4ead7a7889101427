"""Scripts about a whole experiment: names, stopping, callbacks, failures, restoring."""

import os
import random
import time
from pathlib import Path

import numpy as np
from ray import tune

from differential.harness import script
from differential.trainables import (
    Counter,
    curves,
    flaky,
    follow_curve,
    follow_curve_and_save,
    grid,
    raise_error,
    report_and_save,
    saved_state,
)
from differential.views import (
    Recorder,
    error_view,
    grid_view,
)


def report_names(config):
    context = tune.get_context()
    names = {"trial": context.get_trial_name(), "experiment": context.get_experiment_name()}
    tune.report({"score": config["x"], **names})


@script(paths=["store/named", "store/named/folder-1", "store/named/folder-2"])
def names_and_folders(api):
    results = api.fit(
        report_names,
        {"x": grid(1, 2)},
        name="named",
        storage_path=str(api.folder / "store"),
        trial_name_creator=lambda trial: f"trial-{trial.config['x']}",
        trial_dirname_creator=lambda trial: f"folder-{trial.config['x']}",
        verbose=1,
        progress_reporter=tune.CLIReporter(metric_columns=["score"]),
    )
    paths = [results.experiment_path] + [result.path for result in results]
    return grid_view(results) | {"paths": [os.path.relpath(path, api.folder) for path in paths]}


@script(epochs=[4, 3, 2])
def stop_by_dict(api):
    def train(config):
        for epoch in range(1, 9):
            val = {"gain": epoch * config["gain"]}
            tune.report({"score": epoch, "val": val, "timesteps_this_iter": config["steps"]})

    kinds = grid({"gain": 1, "steps": 1}, {"gain": 4, "steps": 1}, {"gain": 1, "steps": 50})
    stop = {"training_iteration": 4, "val/gain": 10, "timesteps_total": 100}
    return grid_view(api.fit(lambda config: train(config["kind"]), {"kind": kinds}, stop=stop))


@script(epochs=[2, 3], kept=[[1, 2], [1, 2, 3]])
def stop_by_function(api):
    space = curves([1, 7, 2], [1, 2, 3])
    results = api.fit(follow_curve_and_save, space, stop=lambda _, result: result["score"] > 5)
    return grid_view(results)


@script(epochs=[2, 3])
def stopper_ends_a_trial_and_then_the_search(api):
    class Enough(tune.Stopper):
        reached = False

        def __call__(self, trial_id, result):
            self.reached |= result["score"] >= 9
            return self.reached or result["score"] < 0

        def stop_all(self):
            return self.reached

    space = curves([1, -1, 2], [1, 2, 9, 3], [5, 5], [6, 6])
    return grid_view(api.fit(follow_curve, space, stop=Enough()))


@script(started=1, num_errors=0, cut_short=True)
def time_budget(api):
    def train(config):
        for epoch in range(600):
            time.sleep(0.1)
            tune.report({"score": epoch})

    results = api.fit(train, num_samples=3, time_budget_s=8)
    return {
        "started": sum("score" in (result.metrics or {}) for result in results),
        "cut_short": results.get_best_result().metrics["training_iteration"] < 600,
        "num_errors": results.num_errors,
    }


@script(
    hooks=f"start{' result checkpoint' * 4} complete"
    " start result checkpoint recover start error end"
)
def order_of_callbacks(api):
    recorder, retry = Recorder(), tune.FailureConfig(max_failures=1)
    train, space = flaky(api.folder, failures=2), {"fail_at": grid(0, 2)}
    results = api.fit(train, space, callbacks=[recorder], failure_config=retry)
    return grid_view(results, history=False) | recorder.view()


@script(quick=True, epochs=[4, 2], num_errors=1, winner={"fail_at": 0})
def one_trial_fails(api):
    return grid_view(api.fit(flaky(api.folder), {"fail_at": grid(0, 3)}))


@script(epochs=[2, None], num_errors=2, winner={"x": 2})
def errors_after_the_last_report_and_before_the_first(api):
    def train(config):
        for epoch in range(config["x"]):
            report_and_save({"score": epoch}, epoch)
        raise_error()

    return grid_view(api.fit(train, {"x": grid(2, 0)}))


@script(epochs=[4], start=2, num_errors=0)
def retry_from_a_checkpoint(api):
    retry = tune.FailureConfig(max_failures=2)
    results = api.fit(flaky(api.folder, failures=2), {"fail_at": 3}, failure_config=retry)
    return grid_view(results, history=False) | {"start": results[0].metrics["start"]}


@script(epochs=[4], start=0, num_errors=0)
def retry_without_a_checkpoint(api):
    retry = tune.FailureConfig(max_failures=-1)
    results = api.fit(flaky(api.folder, save=False), {"fail_at": 3}, failure_config=retry)
    return grid_view(results, history=False) | {"start": results[0].metrics["start"]}


@script(epochs=[4, 1], num_errors=1)
def fail_fast(api):
    fast = tune.FailureConfig(fail_fast=True)
    return grid_view(api.fit(flaky(api.folder), {"fail_at": grid(0, 2, 5, 6)}, failure_config=fast))


@script(error={"is": ["ValueError"], "has message": True})
def fail_fast_raises(api):
    try:
        fast = tune.FailureConfig(fail_fast="raise")
        api.fit(flaky(api.folder), {"fail_at": 2}, failure_config=fast)
    except Exception as error:
        return {"error": error_view(error)}
    return {"error": None}


@script(epochs=[2, 3], num_errors=1)
def worker_dies(api):
    def train(config):
        for epoch in (1, 2, 3):
            time.sleep(0.1)
            if epoch == config["die_at"]:
                os._exit(1)
            report_and_save({"score": epoch}, epoch)

    return grid_view(api.fit(train, {"die_at": grid(3, 0)}))


def fail_and_restore(api, restore):
    """Runs a search whose second trial fails, then views `restore(path, train, space)`."""
    train, space, path = flaky(api.folder), {"fail_at": grid(0, 3)}, api.folder / "broken"
    restorable = [api.can_restore(path)]
    api.fit(train, space, name="broken")
    restorable.append(api.can_restore(path))
    results = restore(path, train, space)
    seen = grid_view(results, history=False, sort_by="fail_at")
    return seen | {"restorable": restorable, "start": seen["trials"][1]["last result"]["start"]}


@script(restorable=[False, True], epochs=[4, 2], num_errors=1)
def restore_leaves_errors_alone(api):
    def restore(path, train, space):
        tuner = api.restore(path=path, trainable=train)
        assert tuner.get_results().num_errors == 1
        return tuner.fit()

    return fail_and_restore(api, restore)


@script(epochs=[4, 4], start=2, num_errors=0)
def restore_resumes_errors(api):
    def restore(path, train, space):
        return api.restore(path, train, param_space=space, resume_errored=True).fit()

    return fail_and_restore(api, restore)


@script(epochs=[4, 4], start=0, num_errors=0)
def restore_restarts_errors(api):
    def restore(path, train, space):
        return api.restore(path, train, restart_errored=True).fit()

    return fail_and_restore(api, restore)


@script(errors=[0, 0, 0])
def retry_does_not_repeat_a_failure_by_chance(api):
    def draw(config):
        """The first number that it ever draws is unlucky."""
        unlucky, drawn = Path(config["file"]), str(random.random())
        if not unlucky.exists():
            unlucky.write_text(drawn)
        if unlucky.read_text() == drawn:
            raise_error()

    def train(config):
        if config["saves"] and not saved_state():
            report_and_save({"score": 1}, 1)
        draw(config)
        tune.report({"score": 2})

    class Model(Counter):
        def step(self):
            if self.iteration:
                draw(self.config)
            return super().step()

    options = {"failure_config": tune.FailureConfig(1), "stop": {"training_iteration": 2}}
    each = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)}
    grids = [
        api.fit(train, {"file": f"{api.folder}/a", "saves": False}, **options),
        api.fit(train, {"file": f"{api.folder}/b", "saves": True}, **options),
        api.fit(Model, {"file": f"{api.folder}/c", "rate": 1}, **options, **each),
    ]
    return {"errors": [results.num_errors for results in grids]}


@script(draws=np.random.RandomState(3).rand(4).tolist(), failed=True)
def retry_of_a_class_that_seeds_itself(api):
    failed = api.folder / "failed"

    class Seeded(Counter):
        def setup(self, config):
            super().setup(config)
            np.random.seed(3)

        def step(self):
            time.sleep(0.1)  # Long enough for Tuneyard to save each epoch.
            if self.iteration == 2 and not failed.exists():
                failed.touch()
                raise_error()
            return {"score": np.random.rand()}

    (result,) = api.fit(
        Seeded, stop={"training_iteration": 4}, failure_config=tune.FailureConfig(1)
    )
    return {"draws": result.metrics_dataframe["score"].tolist()[-4:], "failed": failed.exists()}
