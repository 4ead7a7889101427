"""What holds for every learner in the registry."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.running import ROOT

import tuneyard
from tuneyard.data.table.derivations import DERIVATIONS
from tuneyard.models.table.learner import DERIVED, LEARNERS, learner_kinds

KINDS = learner_kinds()


def test_no_two_learners_share_a_name_or_a_file_and_a_shared_setting_has_one_range():
    assert len(KINDS) == len({kind.file for kind in KINDS.values()}) == len(LEARNERS)
    ranges = {name: one for kind in KINDS.values() for name, one in kind.ranges.items()}
    assert all(ranges[name] == one for kind in KINDS.values() for name, one in kind.ranges.items())


def test_every_derivation_can_be_named_in_any_order_and_no_other():
    assert DERIVED.check("derived", "+".join(reversed(DERIVATIONS))) == "+".join(DERIVATIONS)
    with pytest.raises(tuneyard.InputError, match='no derived "mean". Did you mean "means"'):
        DERIVED.check("derived", "linear+mean")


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
