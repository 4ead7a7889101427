"""A search resumes only if this release reads its file as the one that trained its models did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tuneyard
from tuneyard.errors import InputError

RELEASES = Path(__file__).parent
TABLES = ["format1/table", "format2/table", "format2/auto", "format3/table"]


def plan_resume(folder):
    tuneyard.search(resume=folder, dry_run=True, debug=True)


def misread(folder):
    """Makes its models look as if a column had been taken for other numbers."""
    for file in Path(folder).rglob("encoder.json"):
        encoder = json.loads(file.read_text())
        scale = next(one["scale"] for one in encoder["inputs"] if "scale" in one)
        scale["knots"] = [1000 * knot for knot in scale["knots"]]
        file.write_text(json.dumps(encoder))


@pytest.mark.slow
@pytest.mark.parametrize("deleted", ["best", "checkpoints"])
@pytest.mark.parametrize("name", TABLES)
def test_checkpoints_or_the_export_alone_show_how_the_file_was_read(name, deleted):
    folder = shutil.copytree(RELEASES / name, Path("s"))
    shutil.rmtree(folder / deleted)
    plan_resume(folder)
    misread(folder)
    with pytest.raises(InputError, match="reads it more correctly"):
        plan_resume(folder)


@pytest.mark.slow
@pytest.mark.parametrize("mark", ["-2", "-2-3"])
def test_fingerprint_that_was_stored_with_a_mark_is_that_of_the_same_file(mark):
    file = shutil.copytree(RELEASES / "format2/auto", Path("s")) / "spec.json"
    spec = json.loads(file.read_text())
    file.write_text(json.dumps(spec | {"fingerprint": spec["fingerprint"] + mark}))
    plan_resume("s")
    file.write_text(json.dumps(spec | {"fingerprint": "0" * 64 + mark}))
    with pytest.raises(InputError, match="The data has changed"):
        plan_resume("s")


@pytest.mark.slow
def test_export_that_was_refitted_on_all_rows_of_a_drifting_table_is_no_other_reading():
    steps = np.random.default_rng(0).normal(size=(2, 600))
    days = pd.date_range("2020-01-01", periods=600)
    pd.DataFrame({"day": days, "x": steps[0], "y": steps[1].cumsum()}).to_csv("t.csv", index=False)
    flags = {"family": "lightgbm", "trials": 1, "stop": 1, "mlflow": "off", "debug": True}
    tuneyard.search("auto", data="t.csv", target="y", output="s", **flags)
    exported = json.loads(Path("s/best/encoder.json").read_text())
    assert exported["inputs"][0]["scale"]["knots"][-1] == days[-1].timestamp()
    plan_resume("s")
    misread("s")
    with pytest.raises(InputError, match="reads it more correctly"):
        plan_resume("s")


@pytest.mark.slow
def test_search_whose_encoding_was_guessed_otherwise_goes_on_once_it_is_named():
    towns = ["Łódź", "Białystok", "Częstochowa"] * 40
    rows = pd.DataFrame({"town": towns, "x": range(120), "y": np.sin(range(120))})
    rows.to_csv("t.csv", index=False, encoding="cp1250")
    flags = {"family": "lightgbm", "trials": 1, "stop": 1, "mlflow": "off", "debug": True}
    tuneyard.search("auto", data="t.csv", target="y", encoding="cp1252", output="s", **flags)
    spec = json.loads(Path("s/spec.json").read_text())
    del spec["data"]["encoding"]  # As a release that guessed cp1252 would have stored it.
    Path("s/spec.json").write_text(json.dumps(spec))
    with pytest.raises(InputError, match="--encoding"):
        plan_resume("s")
    tuneyard.search(resume="s", encoding="cp1252", debug=True)
    plan_resume("s")


@pytest.mark.slow
def test_trees_with_no_export_are_not_resumed_on_test_rows_that_are_read_otherwise():
    rows = pd.DataFrame({"town": ["Łódź", "Kraków"] * 60, "x": range(120), "y": np.sin(range(120))})
    rows.to_csv("t.csv", index=False)
    rows.to_csv("test.csv", index=False, encoding="cp1250")
    flags = {"family": "lightgbm", "trials": 1, "stop": 1, "mlflow": "off", "debug": True}
    tuneyard.search("auto", data="t.csv", test="test.csv", target="y", output="s", **flags)
    shutil.rmtree("s/best")
    plan_resume("s")
    with pytest.raises(InputError, match="reads it more correctly"):
        tuneyard.search(resume="s", encoding="cp1252", dry_run=True, debug=True)


@pytest.mark.slow
def test_search_with_no_hash_of_its_values_gets_one_at_its_first_resume():
    file = shutil.copytree(RELEASES / "format2/auto", Path("s")) / "spec.json"
    tuneyard.search(resume="s", mlflow="off", debug=True)
    assert json.loads(file.read_text())["values_hash"]
    plan_resume("s")
