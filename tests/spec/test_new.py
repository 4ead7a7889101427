import fractions

import pytest
from ray import tune
from support.running import WALK

from tuneyard import InputError, SearchSpace
from tuneyard.core.domains import Choice, Range
from tuneyard.core.flags import COMMON_FLAGS
from tuneyard.core.usercode import live_config
from tuneyard.decisions.schedulers import rungs
from tuneyard.engine.plan import plan_new, plan_search
from tuneyard.spec.resolve import resolve
from tuneyard.spec.space import find_space


class Plain(tune.Trainable):
    def step(self):
        return {}


@pytest.fixture
def plan(tmp_path_factory, shop_files):
    def planned(space, **flags):
        data = {"data": shop_files["data"], "target": "band" if space == "b" else "rent"}
        flags = data | flags if space in ("a", "b") else flags
        return plan_new(find_space(space), flags, tmp_path_factory.mktemp("scratch")).spec

    return planned


@pytest.mark.parametrize(
    ("name", "typed", "domain"),
    [
        ("lr", "1e-4", Choice(values=[1e-4])),
        ("lr", "[1e-4,1e-3,1e-3]", Choice(values=[1e-4, 1e-3])),
        ("lr", [0.1, 0.2], Choice(values=[0.1, 0.2])),
        ("lr", "loguniform(1e-5,1e-2)", Range(low=1e-5, high=1e-2, log=True)),
        ("batch_size", "randint(8,65)", Range(low=8, high=64, integer=True)),
        ("layers", "[64,64]", Choice(values=[[64, 64]])),
        ("layers", "32", Choice(values=[[32]])),
        ("layers", "[[64,64],[128]]", Choice(values=[[64, 64], [128]])),
        ("optimizer", "[adam,sgd]", Choice(values=["Adam", "SGD"])),
        ("dropout", "0.1", Choice(values=[0.1])),
    ],
)
def test_any_hyperparameter_is_a_flag(plan, name, typed, domain):
    assert plan("b", **{name: typed}).params[name] == domain


def test_sample_columns_do_not_apply_to_the_users_table(plan):
    assert set(plan("a").data) == {"data", "target", "task", "found_split"}


def test_default_point_is_first_while_the_flags_allow_it(plan):
    usual = {"layers": [512, 512], "batch_size": 256, "lr": 3e-4, "optimizer": "Adam"}
    assert plan("b").default_point == usual
    assert plan("b", lr=0.5).default_point == usual | {"lr": 0.5}
    assert plan("b", lr="[0.5,0.6]").default_point is None


def test_grid_gives_a_range_its_default_and_runs_whole(plan):
    spec = plan("b", schedule="grid")
    assert (spec.params["lr"], spec.trials, list(rungs(spec))) == (Choice(values=[3e-4]), None, [])


def test_grid_can_be_pruned(plan):
    spec = plan("a", schedule="asha", epochs=30)
    assert (spec.sampler, rungs(spec)) == ("grid", [1, 3, 9, 27])


def test_mode_is_known_for_built_in_metrics_and_never_guessed(plan):
    assert plan("b", metric="val_auc").mode == "max"
    with pytest.raises(InputError, match="--mode"):
        plan(WALK, metric="reward")


def test_hyperparameter_keeps_its_name_and_the_flag_takes_a_prefix(plan):
    space = SearchSpace(Plain, {"seed": 1, "tag": "a", "epochs": 2}, metric="loss", seed=4)
    assert (plan(space).seed, plan(space).params["seed"].values) == (4, [1])
    for typed in ({"seed": "[2,3]"}, {"set": ["seed=[2,3]"]}):
        spec = plan(space, tuneyard_seed=5, tag="2020", epochs=7, tuneyard_epochs=9, **typed)
        values = [spec.params[name].values for name in ("seed", "tag", "epochs")]
        assert (spec.seed, spec.stop, values) == (5, 9, [[2, 3], ["2020"], [7]])


def test_flag_beside_a_set_of_its_name_is_refused_and_not_dropped(tmp_path):
    flags = {"metric": "loss", "set": ["keep=[1,2]"], "keep": 5}
    with pytest.raises(InputError, match="--tuneyard_keep"):
        plan_search(SearchSpace(Plain, {"keep": 1}), flags, tmp_path)
    with pytest.raises(InputError, match="--tuneyard_keep"):
        plan_search("script", flags | {"command": "echo {keep}"}, tmp_path)


def test_slip_in_the_default_point_is_answered_before_the_data_is_read(plan):
    space = SearchSpace(find_space("a").trainable, {"lr": 0.1}, default_point={"lr_": 0.1})
    with pytest.raises(InputError, match='default_point has "lr_"'):
        plan(space, data="missing.csv", target="y", schedule="random")


@pytest.mark.parametrize("name", sorted(COMMON_FLAGS.keys() - {"resume", "output", "dry_run"}))
def test_no_flag_takes_a_hyperparameters_name(name):
    found = find_space(SearchSpace(Plain, {name: "a"}, metric="loss"))
    assert resolve(found, {name: "b"}).spec.params[name].values == ["b"]


def test_a_spaces_own_keywords_are_flags_however_they_are_spelt():
    params = {"search_mode": tune.choice(["a", "b"]), "seed": 1}
    found = find_space(SearchSpace(Plain, params, metric="x", mode="max", tuneyard_seed=3))
    spec = resolve(found, {}).spec
    assert (spec.mode, spec.seed, spec.params["search_mode"].values) == ("max", 3, ["a", "b"])


def test_epochs_beside_a_set_of_that_name_is_refused_and_not_dropped():
    found = find_space(SearchSpace(Plain, {"epochs": 1}, metric="loss"))
    with pytest.raises(InputError, match="--tuneyard_epochs"):
        resolve(found, {"epochs": "5", "set": ["epochs=[3,4]"]})


def test_no_hyperparameter_turns_a_dry_run_into_a_search():
    found = find_space(SearchSpace(Plain, {"dry_run": False, "output": "a"}, metric="loss"))
    command = resolve(found, {"dry_run": True, "output": "b"}).command
    assert (command.dry_run, command.output) == (True, "b")


def test_boolean_hyperparameter_takes_the_words_of_a_switch(plan):
    space = SearchSpace(Plain, {"norm": True}, metric="loss")
    assert plan(space, norm="off").params["norm"].values == [False]
    with pytest.raises(InputError, match="true or false"):
        plan(space, norm="batch")


def test_classes_and_nested_settings_come_back_as_they_were_given(plan):
    params = {"net": {"kind": tune.choice([fractions.Fraction]), "size": 3}}
    spec = plan(SearchSpace(Plain, params, metric="loss"))
    assert live_config(spec.default_point) == {"net": {"kind": fractions.Fraction, "size": 3}}


def test_password_of_a_tracking_server_is_not_stored(plan):
    spec = plan(WALK, mlflow="http://ada:hunter2@127.0.0.1:9")
    assert "hunter2" not in spec.model_dump_json()


class Old(tune.Trainable):
    def _setup(self, config): ...
    def _train(self): ...


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (SearchSpace(Old, metric="loss"), "_setup to setup, _train to step"),
        (SearchSpace(dict), "subclass of ray.tune.Trainable"),
        (SearchSpace(Plain, {"x": object()}), "cannot be stored"),
        (SearchSpace(Plain, metric="loss", trails=3), "Did you mean --trials"),
        (Plain, "is not a space"),
        (SearchSpace(Plain), "--metric"),
        (SearchSpace(model=Plain), "KerasModel"),
    ],
)
def test_faulty_space_is_refused_with_the_reason(plan, space, message):
    with pytest.raises(InputError, match=message):
        plan(space)
