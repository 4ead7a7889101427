"""Scripts about one trial: kinds of trainable, what it sees, reports, saves and writes."""

import os
import sys
import threading
import time
from math import nan
from pathlib import Path

import numpy as np
import ray
from ray import tune

from differential.harness import environment, script
from differential.trainables import (
    Counter,
    add_up,
    curves,
    follow_curve,
    follow_curve_and_save,
    grid,
    report_and_save,
)
from differential.views import (
    attempt,
    checkpoint_view,
    folder_view,
    frame_view,
    grid_view,
    result_view,
)


@script(quick=True, epochs=[3, 2], kept=[[1, 2, 3], [1, 2]], winner={"curve": [2, 4.5]})
def function_with_checkpoints(api):
    return grid_view(api.fit(follow_curve_and_save, curves([1, 5, 3], [2, 4.5])))


@script(epochs=[3, 3], scores=[3, 6])
def generator(api):
    def train(config):
        for epoch in (1, 2, 3):
            yield {"score": epoch * config["x"]}

    return grid_view(api.fit(train, {"x": grid(1, 2)}))


@script(epochs=[1, 2], scores=[0, -1])
def returned_dict(api):
    def train(config):
        if config["x"]:
            tune.report({"score": 7, "early": True})
        return {"score": -config["x"]}

    return grid_view(api.fit(train, {"x": grid(0, 1)}))


@script(scores=[4, 0.25, 1], winner={"x": 0.5})
def bare_number_with_mode_only(api):
    results = api.fit(
        lambda config: config["x"] ** 2, {"x": grid(2, 0.5, -1)}, metric=None, mode="min"
    )
    return grid_view(results, metric="_metric")


@script(epochs=[5, 5], kept=[[2, 4, 5], [2, 4, 5]])
def class_with_dict_checkpoints(api):
    keep = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True)
    stop = {"training_iteration": 5}
    return grid_view(api.fit(Counter, {"rate": grid(1, 2)}, stop=stop, checkpoint_config=keep))


@script(epochs=[3, 4], kept=[[2], [2]])
def class_that_decides_when_to_save_and_stop(api):
    class Model(tune.Trainable):
        def step(self):
            epoch = self.iteration + 1
            done = epoch == self.config["epochs"]
            return {"score": epoch, "done": done, "should_checkpoint": epoch == 2}

        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "weights").mkdir()
            Path(checkpoint_dir, "weights", "layer.txt").write_text(str(self.iteration))

    keep = tune.CheckpointConfig(checkpoint_at_end=False)
    space = {"epochs": grid(3, 4)}
    return grid_view(api.fit(Model, space, reuse_actors=False, checkpoint_config=keep))


@script(scores=[45, 90], class_scores=[46])
def with_parameters(api):
    def train(config, data):
        tune.report({"score": int(data.sum()) * config["x"]})

    class Model(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            return {"score": int(self.data.sum()) + 1, "done": True}

    function = api.fit(tune.with_parameters(train, data=np.arange(10)), {"x": grid(1, 2)})
    unsaved = tune.CheckpointConfig(checkpoint_at_end=False)  # Or Ray fails a class without hooks.
    model = tune.with_parameters(Model, data=np.arange(10))
    of_class = grid_view(api.fit(model, checkpoint_config=unsaved))
    return grid_view(function) | {"class": of_class, "class_scores": of_class["scores"]}


def report_resources(config):
    bundles = tune.get_context().get_trial_resources().bundles
    tune.report({"score": sum(bundle["CPU"] for bundle in bundles), "bundles": bundles})


@script(cpus=[[2.0], [1.5], [0.5, 2.0]])
def with_resources(api):
    def fit(resources, space=None):
        return grid_view(api.fit(tune.with_resources(report_resources, resources), space))

    seen = [
        fit({"cpu": 2}),
        fit(tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 0.5}])),
        fit(lambda config: {"cpu": config["cpus"]}, {"cpus": grid(0.5, 2)}),
    ]
    return {"cpus": [view["scores"] for view in seen], "searches": seen}


def count_trials_in_process(config):
    sys.trials_run = getattr(sys, "trials_run", 0) + 1
    tune.report({"score": sys.trials_run})


@script(scores=[1, 2, 3])
def reused_actors_keep_module_state(api):
    return grid_view(api.fit(count_trials_in_process, num_samples=3, reuse_actors=True))


@script(scores=[1, 1])
def fresh_actors_forget_module_state(api):
    return grid_view(api.fit(count_trials_in_process, num_samples=2, reuse_actors=False))


def report_surroundings(config):
    here = Path.cwd().resolve()
    origin = Path(os.environ["TUNE_ORIG_WORKING_DIR"]).resolve()
    yield {
        "score": int(here != origin),
        "named for the trial": here.name == Path(tune.get_context().get_trial_dir()).name,
        "devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


@script(scores=[1])
def trial_starts_in_its_own_folder(api):
    return grid_view(api.fit(report_surroundings))


@script(scores=[0])
def variables_turn_off_chdir_and_loggers(api):
    with environment(RAY_CHDIR_TO_TRIAL_DIR="0", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1"):
        # Ray reads the history from its loggers' files. Tuneyard still has it, from its journal.
        return grid_view(api.fit(report_surroundings), history=False)


@script(notes=["x is 1", "x is 2"])
def files_written_by_a_trial(api):
    def train(config):
        Path("notes.txt").write_text(f"x is {config['x']}")
        plots = Path(tune.get_context().get_trial_dir(), "plots")
        plots.mkdir()
        (plots / "loss.svg").write_text(f"<svg id='{config['x']}'/>")
        report_and_save({"score": config["x"]}, "weights")

    sync = tune.SyncConfig(sync_artifacts=True)
    results = api.fit(train, {"x": grid(1, 2)}, sync_config=sync, reuse_actors=False)
    return grid_view(results) | {"notes": [Path(r.path, "notes.txt").read_text() for r in results]}


@script(printed=[{"stdout": ["out"], "stderr": ["err"]}, {"all.log": ["err", "out"]}])
def log_to_file(api):
    def train(config):
        print("said out", flush=True)
        print("said err", file=sys.stderr, flush=True)
        report_and_save({"score": 1}, "weights")

    def said(file):
        lines = file.read_text().splitlines()
        return sorted(line.removeprefix("said ") for line in lines if line.startswith("said "))

    def printed(setting, *names):
        sync = tune.SyncConfig(sync_artifacts=True)
        [result] = api.fit(train, log_to_file=setting, sync_config=sync)
        return {name: said(Path(result.path, name)) for name in names}

    return {"printed": [printed(True, "stdout", "stderr"), printed("all.log", "all.log")]}


@script(kept=[[3, 4], [1]])
def latest_checkpoints_are_kept(api):
    keep = tune.CheckpointConfig(num_to_keep=2)
    space = curves([9, 1, 2, 3], [4])
    return grid_view(api.fit(follow_curve_and_save, space, checkpoint_config=keep))


@script(kept=[[4, 2], [3, 4]], best=[{"state.txt": "2"}, {"state.txt": "4"}])
def best_checkpoints_are_kept(api):
    keep = tune.CheckpointConfig(
        num_to_keep=2, checkpoint_score_attribute="score", checkpoint_score_order="min"
    )
    space = curves([5, 1, 4, 2, 6], [4, 3, 2, 1])
    results = api.fit(follow_curve_and_save, space, mode="min", checkpoint_config=keep)
    best = [checkpoint_view(result.get_best_checkpoint("score", "min")) for result in results]
    return grid_view(results) | {"best": best}


@script(epochs=[5], kept=[[2, 4]])
def some_reports_have_no_checkpoint(api):
    def train(config):
        for epoch in range(1, 6):
            if epoch % 2:
                tune.report({"score": epoch})
            else:
                report_and_save({"score": epoch}, epoch)

    return grid_view(api.fit(train))


@script(winner={"curve": [nan, 2, 4]})
def nan_scores_and_scopes(api):
    space = curves([1, 9, nan], [nan, 2, 4], [3, 8, 3], [5, 5, 3.5], [nan, nan])
    results = api.fit(follow_curve, space)

    def best(**options):
        return attempt(lambda: results.get_best_result(**options).config)

    winners = {
        (scope, mode, skip): best(scope=scope, mode=mode, filter_nan_and_inf=skip)
        for scope in ("last", "all", "avg", "last-5-avg", "last-10-avg")
        for mode in ("min", "max")
        for skip in (True, False)
    }
    return grid_view(results) | {"winners": winners}


@script(winner={"raises": ["ValueError"]}, chosen={"x": 1})
def no_metric_or_mode(api):
    results = api.fit(add_up, {"x": grid(2, 1, 3)}, metric=None, mode=None)
    return grid_view(results) | {
        "chosen": results.get_best_result("score", "min").config,
        "unknown metric": attempt(lambda: results.get_best_result("loss", "min").config),
    }


def skip_the_metric_once(config):
    tune.report({"score": config["x"]})
    tune.report({"other": 5})
    if config["x"] == 1:
        tune.report({"score": 3})


@script(fit={"raises": ["TuneError"]})
def report_without_the_metric_is_an_error(api):
    return {"fit": attempt(lambda: grid_view(api.fit(skip_the_metric_once, {"x": 1})))}


@script(epochs=[3, 2], scores=[3, None])
def report_without_the_metric_is_allowed(api):
    with environment(TUNE_DISABLE_STRICT_METRIC_CHECKING="1"):
        return grid_view(api.fit(skip_the_metric_once, {"x": grid(1, 4)}))


@script(epochs=[None, 1], num_terminated=2)
def function_that_reports_nothing(api):
    def train(config):
        if config["x"]:
            tune.report({"score": 1})

    return grid_view(api.fit(train, {"x": grid(0, 1)}))


@script(epochs=[2, 2], winner={"x": 2})
def texts_lists_and_nested_results(api):
    def train(config):
        for epoch in (1, 2):
            val = {"score": epoch * config["x"], "by class": {"cat": 0.5}}
            odd = {"missing": None, "flag": True, "numpy": np.float32(0.5), "shape": (2, 3)}
            tune.report({"val": val, "phase": f"epoch {epoch}", "sizes": [1, 2.0], **odd})

    results = api.fit(train, {"x": grid(1, 2)}, metric="val/score")
    return grid_view(results, "val/score") | {"frame": frame_view(results[0].metrics_dataframe)}


@script(winner={"x": 2})
def numpy_scores_and_a_link_of_the_trials_own(api):
    def train(config):
        folder = Path(tune.get_context().get_trial_dir())
        (folder / "model.txt").write_text("weights")
        (folder / "checkpoint_best").symlink_to("model.txt")
        tune.report({"score": np.float32(config["x"]), "count": np.int64(-config["x"])})

    results = api.fit(train, {"x": grid(1, 2)}, sync_config=tune.SyncConfig(sync_artifacts=True))
    return grid_view(results) | {"by count": results.get_best_result("count", "max").config}


@script(last=[3, 4], best=[5, 4])
def dataframes_and_result_from_path(api):
    space = curves([1, 5, 3], [2, 4]) | {"model": {"depth": 2}}
    results = api.fit(follow_curve_and_save, space)
    last = frame_view(results.get_dataframe())
    best = frame_view(results.get_dataframe(filter_metric="score", filter_mode="max"))
    return {
        "last": last["score"],
        "best": best["score"],
        "frames": [last, best],
        "from path": [result_view(tune.Result.from_path(result.path)) for result in results],
    }


@script(epochs=[2], scores=[6])
def ray_train_inside_a_trial(api):
    storage = str(api.folder / "train")

    def train(config):
        import ray.train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        def worker(config):
            for epoch in (1, 2):
                ray.train.report({"score": epoch * config["x"]})

        DataParallelTrainer(
            worker,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(storage_path=storage, callbacks=[TuneReportCallback()]),
        ).fit()

    return grid_view(api.fit(train, {"x": 3}, reuse_actors=False))


@script(scores=[111, 121])
def references_and_serializers(api):
    class Connection:
        def __init__(self, port):
            self.port, self.lock = port, threading.Lock()

    def train(config, connection):
        return {"score": sum(ray.get([one, config["tens"]], timeout=20)) + connection.port}

    one = ray.put(1)
    ray.util.register_serializer(Connection, serializer=lambda c: c.port, deserializer=Connection)
    try:
        trainable = tune.with_parameters(train, connection=Connection(100))
        results = api.fit(trainable, {"tens": grid(ray.put(10), ray.put(20))})
    finally:
        ray.util.deregister_serializer(Connection)
    return {
        "scores": [result.metrics.get("score") for result in results],
        "winner": ray.get(results.get_best_result().config["tens"], timeout=20),
    }


@script(ranks=[None] * 5, saved="kept", experiment="named")
def context_of_a_trial(api):
    def train(config):
        context = tune.get_context()
        storage = context.get_storage()
        Path(storage.trial_fs_path, "direct.txt").write_text("kept")
        asked = "world_size", "world_rank", "local_rank", "local_world_size", "node_rank"
        return {
            "score": 1,
            "ranks": [getattr(context, f"get_{name}")() for name in asked],
            "path": f"{storage.experiment_fs_path}/{storage.trial_dir_name}",
            "experiment": storage.experiment_dir_name,
        }

    (result,) = api.fit(train, name="named")
    return {name: result.metrics[name] for name in ("ranks", "experiment")} | {
        "is its path": result.metrics["path"] == result.path,
        "saved": Path(result.path, "direct.txt").read_text(),
    }


@script(errors=[[True, True, True, 7]] * 2)
def error_of_the_users_own_class(api):
    class Diverged(ValueError):
        step = None

    def train(config):
        tune.report({"score": 1})
        error = Diverged("too high")
        error.step = 7
        raise error

    def view(error):
        kinds = Diverged, ValueError, ray.exceptions.RayTaskError
        return [*(isinstance(error, kind) for kind in kinds), error.cause.step]

    (result,) = api.fit(train)
    return {"errors": [view(result.error), view(tune.Result.from_path(result.path).error)]}


@script(stopping_criterion={"training_iteration": 2}, bundles=[{"CPU": 2.0}])
def attributes_of_a_trial(api):
    def train(config):
        for epoch in range(1, 4):
            report_and_save({"score": epoch}, epoch)

    limits = {"stop": {"training_iteration": 2}, "max_failures": 3}
    (trial,) = api.run(train, resources_per_trial={"cpu": 2}, **limits).trials
    names = "stopping_criterion max_failures log_to_file checkpoint_freq"
    names += " has_reported_at_least_once node_ip pickled_error_file TERMINATED"
    return {name: getattr(trial, name) for name in names.split()} | {
        "bundles": trial.placement_group_factory.bundles,
        "saves at end": bool(trial.checkpoint_at_end),
        "latest": trial.latest_checkpoint_result.metrics["score"],
        "summed up": sorted(trial.metric_analysis),
        "recent": list(trial.metric_n_steps["score"]["5"]),
    }


@script(draws=[np.random.RandomState(42).rand(2).tolist()] * 2)
def class_that_seeds_itself(api):
    class Seeded(Counter):
        def setup(self, config):
            super().setup(config)
            np.random.seed(42)

        def step(self):
            return {"score": np.random.rand()}

    results = api.fit(Seeded, {"x": grid(1, 2)}, stop={"training_iteration": 2}, reuse_actors=False)
    return {"draws": [result.metrics_dataframe["score"].tolist() for result in results]}


@script(threads="2")
def threads_follow_the_trials_cpus(api):
    def train(config):
        return {"score": 1, "threads": os.environ["OMP_NUM_THREADS"]}

    return {"threads": api.fit(tune.with_resources(train, {"cpu": 2}))[0].metrics["threads"]}


@script(has_results=True)
def callback_finds_the_logs_at_a_trials_end(api):
    class Lister(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            self.found = folder_view(trial.local_path)

    api.fit(add_up, {"x": 1}, callbacks=[lister := Lister()])
    return {"found": lister.found, "has_results": "result.json" in lister.found}


@script(draws=np.random.RandomState(42).rand(8)[[0, 1, 3, 4, 6]].tolist())
def class_that_draws_as_it_saves(api):
    class Traced(Counter):
        def setup(self, config):
            np.random.seed(42)

        def step(self):
            time.sleep(0.1)  # Long enough for Tuneyard to save each epoch.
            return {"score": np.random.rand()}

        def save_checkpoint(self, checkpoint_dir):
            return {"example": np.random.rand()}

    keep = tune.CheckpointConfig(checkpoint_frequency=2)
    (result,) = api.fit(Traced, stop={"training_iteration": 5}, checkpoint_config=keep)
    return {"draws": result.metrics_dataframe["score"].tolist()}


@script(params="mine")
def callback_writes_over_a_log(api):
    class Writer(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            Path(trial.local_path, "params.json").write_text("mine")

    (result,) = api.fit(add_up, {"x": 1}, callbacks=[Writer()])
    return {"params": Path(result.path, "params.json").read_text()}
