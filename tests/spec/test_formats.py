"""What the folders of earlier formats need when they are read. `tests/releases` runs them."""

import json
import shutil
from pathlib import Path

import pytest
from support.running import ROOT, SPACES

from tuneyard import InputError
from tuneyard.engine.plan import plan_search
from tuneyard.launch.tuner.observer import RayObserver
from tuneyard.launch.tuner.searchers import Define
from tuneyard.spec.policy import Policy, Retention
from tuneyard.spec.resume import read_stored_space
from tuneyard.spec.space import StoredSpace
from tuneyard.store.folder import SearchFolder

RELEASES = ROOT / "tests/releases"

COPY_OF_A = """
from ray import tune

from tuneyard.space import SearchSpace
from tuneyard.trainables.keras import KerasTrainable

SPACE = SearchSpace(trainable=KerasTrainable, params={"lr": tune.grid_search([1e-4, 1e-3])})
"""


def spec_of(name):
    return SearchFolder(RELEASES / name).read_spec()


@pytest.mark.parametrize("name", ["format1/own_keras", "format1/text", "format2/text"])
def test_early_search_keeps_its_random_split_and_plain_scores(name):
    data = spec_of(name).data
    assert (data["split"], data["plain_scores"]) == ("random", True)


def test_split_that_an_early_search_named_is_kept():
    assert spec_of("format2/table").split == "group:date"


def test_only_format_1_keeps_the_first_recipe_for_text():
    first = {"one_label": True, "plain_recipe": True, "label_smoothing": 0}
    assert first.items() <= spec_of("format1/text").data.items()
    assert not first.keys() & spec_of("format2/text").data.keys()


def test_keras_search_of_format_1_stays_on_tensorflow(tmp_path):
    folder = shutil.copytree(RELEASES / "format1/table", Path("s"))
    with pytest.raises(InputError, match="conflicts with the search's backend, tensorflow"):
        plan_search(None, {"resume": folder, "backend": "jax"}, tmp_path)


def test_search_of_format_2_reads_no_metric_from_prose():
    assert spec_of("format2/pbt").policy == Policy(reads_prose=False)


@pytest.mark.parametrize(("fail_fast", "gives_up"), [(False, "never"), (True, "any")])
def test_tuner_settings_of_format_2_become_a_policy(fail_fast, gives_up):
    file = shutil.copytree(RELEASES / "format2/tuner", Path("s")) / "spec.json"
    stored = json.loads(file.read_text())
    settings = {"points": [{"x": 1}], "stop_at": {"val_loss": 9}, "max_failures": 2}
    stored["tuner"] |= settings | {"fail_fast": fail_fast}
    file.write_text(json.dumps(stored))
    assert SearchFolder.find("s").read_spec().policy == Policy(
        **settings,
        gives_up=gives_up,
        repeats_configs=True,
        nan_ends=False,
        whole_results=True,
        retention=Retention(count=1, metric="val_loss", mode="min"),
    )


def test_stored_space_of_format_2_finds_the_classes_that_have_moved(monkeypatch):
    monkeypatch.syspath_prepend(SPACES)
    folder = SearchFolder(RELEASES / "format2/tuner")
    space = read_stored_space(folder.read_spec(), folder)
    assert type(space) is StoredSpace
    assert (type(space.observer), type(space.define)) == (RayObserver, Define)


def test_space_file_copied_from_a_built_in_one_of_format_1_resumes(tmp_path):
    folder = shutil.copytree(RELEASES / "format1/table", Path("s"))
    (folder / "code").mkdir()
    (folder / "code/my_a.py").write_text(COPY_OF_A)
    stored = json.loads((folder / "spec.json").read_text())
    stored["space"], stored["code"]["file"] = "my_a", "/home/user/my_a.py"
    (folder / "spec.json").write_text(json.dumps(stored))
    plan = plan_search(None, {"resume": folder, "stop": 8}, tmp_path)
    assert (plan.space_file, plan.spec.stop) == (folder.resolve() / "code/my_a.py", 8)
