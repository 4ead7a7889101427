"""What holds for every learner in the registry."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.running import ROOT

import tuneyard
from tuneyard.models.table.learner import LEARNERS, learner_kinds

KINDS = learner_kinds()


def test_no_two_learners_share_a_name_a_file_or_a_hyperparameter():
    assert len(KINDS) == len({kind.file for kind in KINDS.values()}) == len(LEARNERS)
    names = [name for kind in KINDS.values() for name in kind.settings.defaults]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_learner_searches_only_its_own_settings(kind):
    assert kind.ranges.keys() <= kind.settings.defaults.keys()
    assert kind.portfolio
    assert all(point.keys() <= kind.ranges.keys() for point in kind.portfolio.values())


def test_listing_the_learners_imports_no_framework():
    program = """
import sys
from tuneyard.core.registry import families
from tuneyard.models.keras import backend, files, model
backend.prefer()
assert any("eta" in family.defaults for family in families())
print({"jax", "keras", "lightgbm", "pandas", "sklearn", "tensorflow", "torch"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


def test_export_with_a_model_of_no_known_learner_is_refused():
    shutil.copytree(ROOT / "tests/releases/format2/auto/best", "best")
    for file in [*Path("best").rglob("trees.txt"), *Path("best").rglob("network.json")]:
        file.unlink()
    with pytest.raises(tuneyard.InputError, match="holds no model that this Tuneyard knows"):
        tuneyard.load("best")
