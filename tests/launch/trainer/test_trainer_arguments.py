"""What `hyperparameter_search` makes of its arguments, and of the trainer's."""

import shutil
from pathlib import Path

import optuna
import pytest
from ray import tune
from support.running import status

import tuneyard
from tuneyard import InputError

pytestmark = pytest.mark.slow

RATES = {"learning_rate": tune.loguniform(1e-4, 1e-2)}


def rates(trial):
    return {"learning_rate": trial.suggest_float("rate", 1e-4, 1e-2, log=True)}


@pytest.fixture(autouse=True)
def one_thread():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def make(tiny_model):
    """Makes a trainer. The keywords are those of `Trainer` and of `TrainingArguments`."""
    import transformers as hf
    from datasets import Dataset

    def load(**config):
        return hf.AutoModelForSequenceClassification.from_pretrained(tiny_model, **config)

    def make(kind=hf.Trainer, count=24, **given):
        rows = [
            {"input_ids": [2, 5 + at % 6, 20 + at], "label": at % 6 // 3} for at in range(count)
        ]
        parts = dict.fromkeys(["train_dataset", "eval_dataset"], Dataset.from_list(rows))
        parts |= {} if "model" in given else {"model_init": lambda: load()}
        fields = hf.TrainingArguments.__dataclass_fields__
        parts |= {name: given.pop(name) for name in given.keys() - fields}
        usual = {"eval_strategy": "epoch", "num_train_epochs": 2, "disable_tqdm": True}
        return kind(args=hf.TrainingArguments("own", **usual | given), **parts)

    make.load = load
    return make


def search(trainer, hp_space=RATES, **flags):
    usual = {"n_trials": 2, "debug": True, "mlflow": "off", "output": "s"}
    return tuneyard.hyperparameter_search(trainer, hp_space, **usual | flags)


def losses(trial=0, folder="s"):
    return [row["eval_loss"] for row in status(folder)["trials"][trial]["history"]]


def plain_loss(trainer):
    trainer.train()
    return trainer.evaluate()["eval_loss"]


def fixed(**settings):
    return {name: tune.choice([value]) for name, value in settings.items()}


@pytest.mark.parametrize("backend", [None, "ray"])
def test_default_space_gives_settings_that_can_be_set_on_the_trainer(make, backend):
    trainer = make(eval_strategy="no", save_strategy="no")
    best = search(trainer, None, backend=backend)
    assert len(losses()) == 1
    for name, value in best.hyperparameters.items():
        setattr(trainer.args, name, value)
    assert best.objective == plain_loss(make(eval_strategy="no", **best.hyperparameters))
    trainer.train()


@pytest.mark.parametrize(
    "setting",
    [
        {"label_smoothing_factor": 0.2},
        {"neftune_noise_alpha": 5.0},
        {"warmup_steps": 0.5},
        {"lr_scheduler_type": "cosine"},
        {"gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_setting_has_the_effect_that_it_has_when_typed(make, setting):
    best = search(make(learning_rate=0.01), fixed(**setting), n_trials=1)
    assert best.objective == plain_loss(make(learning_rate=0.01, **setting))
    assert best.objective != plain_loss(make(learning_rate=0.01))


def test_model_init_reads_rays_config(make):
    def model_init(trial):
        return make.load(hidden_dropout_prob=trial["dropout"] if trial else 0.1)

    best = search(make(model_init=model_init), fixed(dropout=0.4), n_trials=1)
    assert best.objective == plain_loss(make(model_init=lambda: model_init({"dropout": 0.4})))
    with pytest.raises(InputError, match='"learning_rte".*Did you mean "learning_rate"'):
        search(make(model_init=model_init), fixed(dropout=0.4, learning_rte=1), output="typo")


def test_best_model_at_end_and_early_stopping_leave_the_users_folder_alone(make):
    import transformers as hf

    def trainer():
        saving = {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1}
        flipped = make().eval_dataset.map(lambda row: {"label": 1 - row["label"]})
        stopper = [hf.EarlyStoppingCallback(2)]
        return make(num_train_epochs=9, eval_dataset=flipped, callbacks=stopper, **saving)

    Path("own/checkpoint-3").mkdir(parents=True)
    best = search(trainer(), fixed(learning_rate=0.01), n_trials=1)
    assert [*Path("own").rglob("*")] == [Path("own/checkpoint-3")]
    assert 2 < len(losses()) < 9
    assert best.objective == min(losses()) < losses()[-1]
    assert not [*Path("s/best").rglob("*.pt")]
    winner = hf.AutoModelForSequenceClassification.from_pretrained("s/best")
    scorer = make(model=winner, eval_dataset=trainer().eval_dataset)
    assert scorer.evaluate()["eval_loss"] == best.objective


def test_several_directions_give_the_pareto_front(make):
    runs = search(
        make(),
        rates,
        n_trials=3,
        direction=["minimize", "maximize"],
        compute_objective=lambda metrics: [metrics["eval_loss"]] * 2,
        sampler=optuna.samplers.RandomSampler(0),
    )
    assert len(runs) == 3
    assert all(run.objective == [losses(int(run.run_id))[-1]] * 2 for run in runs)


def test_optunas_arguments_keep_their_meaning(make):
    flags = {"pruner": optuna.pruners.NopPruner(), "timeout": 600, "n_jobs": 1}
    flags |= {"hp_name": lambda trial: f"run {trial.number}", "gc_after_trial": True}
    best = search(make(), rates, sampler=optuna.samplers.TPESampler(seed=3), **flags)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3))
    study.optimize(lambda trial: rates(trial)["learning_rate"], 2)
    drawn = [trial["config"]["rate"] for trial in status("s")["trials"]]
    assert drawn == pytest.approx([trial.value for trial in study.trials])
    state = best.run_summary._state
    assert (state.spec.schedule, state.spec.time_budget) == ("random", 600)
    assert state.trials[1].named.name == "run 1"

    search(make(), rates, sampler=optuna.samplers.TPESampler(seed=3), resume=True, n_trials=3)
    study.optimize(lambda trial: rates(trial)["learning_rate"], 1)
    assert status("s")["trials"][2]["config"]["rate"] == pytest.approx(study.trials[2].value)


def test_rays_arguments_keep_their_meaning(make):
    scheduler = tune.schedulers.ASHAScheduler(max_t=2, grace_period=2)
    grid = {"learning_rate": tune.grid_search([1e-3, 1e-2])}
    flags = {"scheduler": scheduler, "resources_per_trial": {"cpu": 0.5}, "n_trials": 1}
    best = search(make(num_train_epochs=5), lambda _: grid, **flags)
    assert [len(trial["history"]) for trial in status("s")["trials"]] == [2, 2]
    assert best.run_summary._state.spec.cpu == 0.5


@pytest.mark.parametrize(
    ("given", "space", "said"),
    [
        ({"eval_strategy": "steps", "eval_steps": 1, "max_steps": 20}, RATES, "epoch 4, 12"),
        ({}, fixed(per_device_train_batch_size=4), "ASHA prunes after epoch 1"),
        (
            {"eval_strategy": "steps", "eval_steps": 2},
            fixed(per_device_train_batch_size=4),
            "No trial is pruned",
        ),
        ({"report_to": "mlflow"}, RATES, "Trials do without report_to"),
    ],
)
def test_plan_says_how_trials_are_pruned_and_logged(make, capsys, given, space, said):
    assert search(make(**given), space, dry_run=True) is None
    assert said in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    "flags",
    [
        {"pruner": optuna.pruners.MedianPruner()},
        {"pruner": optuna.pruners.HyperbandPruner()},
        {"keep_checkpoints_num": 1, "checkpoint_score_attr": "training_iteration"},
        {"raise_on_failed_trial": False},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_plan_says_what_takes_the_place_of_a_backends_argument(make, capsys, flags):
    search(make(), dry_run=True, **flags)
    plan = " ".join("".join(capsys.readouterr()).split())
    assert "ASHA prunes after epoch 1" in plan
    assert all(f"{name}= is not used" in plan for name in flags)


@pytest.mark.parametrize(
    ("given", "flags", "said"),
    [
        ({}, {"hp_space": fixed(warmup_ration=0.1)}, "no training argument"),
        ({}, {"hp_space": fixed(save_total_limit=1)}, "cannot be searched"),
        ({}, {"backend": "wandb"}, "backend cannot be"),
        ({}, {"direction": "maximise"}, 'Did you mean "maximize"'),
        ({}, {"storage": "sqlite:///a.db"}, "storage= is not supported"),
        ({}, {"schedule": "pbt"}, "PBT is not supported"),
        ({}, {"scheduler": tune.schedulers.HyperBandScheduler()}, "is not supported"),
        ({}, {"trails": 3}, "trials"),
        ({"compute_metrics": len}, {}, "Is a higher score better"),
        ({}, {"direction": "maximize", "mode": "min"}, "Omit them"),
        ({"eval_dataset": None, "eval_strategy": "no"}, {}, "eval_dataset"),
    ],
)
def test_refusal_comes_before_anything_is_created(make, given, flags, said):
    trainer = make(**given)
    with pytest.raises(InputError, match=said):
        search(trainer, **flags)
    assert not Path("s").exists()
    assert trainer.model is not None


def test_setting_that_a_subclass_used_as_it_was_made_is_refused_unless_it_kept_it(make):
    import transformers as hf

    class Scaled(hf.Trainer):
        def __init__(self, args, train_dataset, **parts):
            args.scale, args.rows = 1.0, 8
            super().__init__(args=args, train_dataset=train_dataset.take(args.rows), **parts)
            self.scale = args.scale

        def evaluate(self, *given, **named):
            metrics = super().evaluate(*given, **named)
            metrics["eval_loss"] *= self.scale
            return metrics

    with pytest.raises(InputError, match="Scaled used rows as it was made"):
        search(make(Scaled), fixed(rows=4))
    assert search(make(Scaled), fixed(scale=2.0)).objective == 2 * plain_loss(make(Scaled))


def test_search_outlives_the_files_of_its_data_and_refuses_other_data(make):
    from datasets import load_from_disk

    make().train_dataset.save_to_disk("rows")
    search(make(), n_trials=3, output="whole")
    search(make(train_dataset=load_from_disk("rows")))
    shutil.rmtree("rows")
    with pytest.raises(InputError, match="train_dataset has changed"):
        search(make(count=23), resume=True)
    with pytest.raises(InputError, match="weight_decay has changed"):
        search(make(weight_decay=0.5), resume=True)
    tuneyard.search(resume="s", trials=3, debug=True)
    assert status("s")["trials"] == status("whole")["trials"]


def test_resume_starts_trials_from_the_weights_that_the_search_began_with(make):
    import torch

    for seed, flags in enumerate([{"n_trials": 1}, {"resume": True}]):
        torch.manual_seed(seed)  # It draws the head.
        search(make(model=make.load()), **flags)
    torch.manual_seed(0)
    search(make(model=make.load()), output="whole")
    assert status("s")["trials"] == status("whole")["trials"]


def test_confirmation_trains_on_fresh_seeds(make):
    from tuneyard.cli.main import run
    from tuneyard.store.folder import SearchFolder

    search(make(eval_strategy="no", hub_token="hf_secret"))
    assert run(["confirm", "s", "--top", "2", "--seeds", "2", "--debug"]) == 0
    repeats = SearchFolder.find("s").read_state().repeats.values()
    assert len({trial.best_score for trial in repeats}) == 4
    files = filter(Path.is_file, Path("s").rglob("*"))
    assert not any(b"hf_secret" in file.read_bytes() for file in files)


def test_callback_may_hold_the_trainer_and_score_other_rows_beside_several_sets(make):
    import transformers as hf

    class OnTrainingRows(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                trainer.evaluate(trainer.train_dataset, metric_key_prefix="train")

    rows = make().eval_dataset
    trainer = make(eval_dataset={"a": rows.take(8), "b": rows}, callbacks=[OnTrainingRows()])
    trainer.train()
    plain = trainer.evaluate()
    best = search(trainer, fixed(seed=42), n_trials=1)
    assert len(status("s")["trials"][0]["history"]) == 2
    assert best.objective == plain["eval_a_loss"] + plain["eval_b_loss"]

    search(trainer, n_trials=1, output="resumed", schedule="random")
    search(trainer, n_trials=2, output="resumed", resume=True, schedule="random")
    assert len(status("resumed")["trials"][1]["history"]) == 2
    trainer.train()
    assert any("train_runtime" in row and row["step"] == 1 for row in trainer.state.log_history)
    assert trainer.evaluate()["eval_a_loss"] == plain["eval_a_loss"]


def test_winner_that_was_cut_short_is_exported_without_its_optimizer(make):
    search(make(), stop=1)
    assert Path("s/best/model.safetensors").exists()
    assert not [*Path("s/best").rglob("*.pt")]
