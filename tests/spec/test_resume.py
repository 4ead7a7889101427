import shutil

import pytest
from support.running import SPACES

from tuneyard import InputError
from tuneyard.engine.plan import plan_new, plan_resume
from tuneyard.spec.space import find_space


@pytest.fixture
def begin(tmp_path_factory):
    """Creates a search folder, and gives a function that plans its resume."""

    def begun(space, **flags):
        plan = plan_new(find_space(space), flags, tmp_path_factory.mktemp("scratch"))
        with plan.folder.lock():
            plan.write()

        def resume(space=None, **flags):
            found = space and find_space(space)
            return plan_resume(plan.folder, found, flags, tmp_path_factory.mktemp("scratch"))

        return resume

    return begun


@pytest.fixture
def own_space(tmp_path):
    return shutil.copytree(SPACES, tmp_path / "my code") / "walk.py"


def test_same_command_again_changes_nothing(begin, shop_files):
    flags = shop_files | {"target": "rent", "lr": "[0.1,0.2]", "stop": "7"}
    plan = begin("a", **flags)("a", **flags)
    assert plan.spec == plan.earlier


@pytest.mark.parametrize(
    "flags",
    [{"seed": 1}, {"stop": 3}, {"trials": 2}, {"schedule": "random"}, {"lr": 0.1}, {"pause": 1}],
)
def test_conflicting_flag_is_refused(begin, own_space, flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))} .* conflicts"):
        begin(own_space)(**flags)


def test_limits_and_choices_may_grow_and_resources_change(begin, own_space):
    spec = begin(own_space)(trials=20, stop=30, pause="[1,0.0]", cpu=2).spec
    assert (spec.trials, spec.stop, spec.params["pause"].values, spec.cpu) == (20, 30, [0, 1], 2)


def test_changed_data_is_refused_and_moved_data_is_not(begin, shop_files, tmp_path):
    data = shutil.copy(shop_files["data"], tmp_path / "rows.csv")
    resume = begin("a", data=data, target="rent")
    with pytest.raises(InputError, match="--target .* conflicts"):
        resume(target="age")
    data.write_text(data.read_text().replace("north", "west", 1))
    with pytest.raises(InputError, match="data has changed"):
        resume()
    assert resume(data=shop_files["data"]).spec.data["data"] == str(shop_files["data"])


def test_edited_space_file_is_used_only_when_it_is_named(begin, own_space):
    resume = begin(own_space)
    own_space.write_text(own_space.read_text().replace("trials=8", "trials=11"))
    unnamed, named = resume(), resume(own_space)
    assert (unnamed.space_file.parent.name, unnamed.spec.trials) == ("code", 8)
    assert (named.space_file, named.spec.trials) == (own_space, 11)
    assert "has changed" in unnamed.warnings[0]


def test_edit_that_would_change_the_search_is_refused_and_not_ignored(begin, own_space):
    resume = begin(own_space)
    own_space.write_text(own_space.read_text().replace('metric="val_loss"', 'metric="loss"'))
    with pytest.raises(InputError, match="metric loss conflicts"):
        resume(own_space)


def test_search_keeps_the_siblings_that_its_space_imports(begin, own_space):
    code = begin(own_space)().folder.code
    assert sorted(path.name for path in code.iterdir()) == ["drift.py", "walk.py"]


def test_another_space_is_refused(begin, shop_files):
    with pytest.raises(InputError, match='a search of "a"'):
        begin("a", data=shop_files["data"], target="rent")("b")
