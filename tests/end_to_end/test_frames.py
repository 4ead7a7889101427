"""DataFrames as a search's rows, and what Python gets back."""

import datetime
import gc
import pickle
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from ray import tune
from support.running import status, tuneyard_run

import tuneyard
from tuneyard.report.commands import new_search
from tuneyard.report.review import Review
from tuneyard.store import removal
from tuneyard.store.folder import SearchFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_flushing")]

SMALL = {"family": "linear", "trials": 1, "mlflow": "off", "debug": True, "target": "rent"}


@pytest.fixture
def shops(shop_files):
    return {name: pd.read_csv(file).drop(columns="band") for name, file in shop_files.items()}


def scores(folder):
    found = status(folder)
    return found["data"], found["best"]["metrics"]["val_loss"], found["best"]["test"]


def test_frames_score_as_their_parquet_files_do_and_are_named_as_frames(shops, capsys):
    files = {name: f"{name}.parquet" for name in shops}
    for name, frame in shops.items():
        frame["town"] = frame["town"].astype("category")
        frame.index = pd.Index(frame.pop("age").astype("Int32"))
        frame.to_parquet(files[name])
    before = shops["data"].copy()
    tuneyard.search("auto", **shops, **SMALL, output="frames")
    printed = capsys.readouterr().out
    assert "the DataFrame: 600 training" in printed and "Numbers: age, area" in printed
    assert "scratch" not in printed and ".parquet" not in printed
    pd.testing.assert_frame_equal(shops["data"], before)
    tuneyard.search("auto", **files, **SMALL, output="files")
    assert scores("frames") == scores("files")


def test_moved_folder_goes_on_without_the_frames_and_only_it_holds_their_rows(shops):
    shops["data"]["note"] = "a-private-note"
    shops["val"] = {"north/west": shops["val"][:70], "south": shops["val"][70:]}
    space = {**SMALL, "family": "lightgbm", "stop": 2}
    tuneyard.search("auto", **shops, **space, output="s")
    files = filter(Path.is_file, Path("s").rglob("*"))
    holding = [f for f in files if b"a-private-note" in f.read_bytes()]
    assert holding == [Path("s/frames/the DataFrame.parquet")]
    shutil.move("s", "moved")
    tuneyard_run("--resume", "moved", "--trials", 2, "--debug")
    tuneyard_run("confirm", "moved", "--seeds", 2, "--debug")
    tuneyard_run("export", "moved", "--trial", 1, "--output", "second", "--debug")
    assert len(tuneyard.load("second").predict(shops["test"])) == 150
    assert not list(Path("second").rglob("*.parquet"))
    assert len(status("moved")["trials"]) == 2 and status("moved")["confirmation"]["complete"]

    folder = SearchFolder.find("moved")
    again = shlex.split(new_search(Review.read(folder), "again"))[1:]
    assert "the DataFrame: 600 training" in tuneyard_run(*again, "--dry_run", "--debug").stdout
    assert not removal.remove_search(folder) and not Path("moved").exists()


def test_resume_takes_the_same_rows_and_refuses_others(shops):
    rows = shops["data"]
    tuneyard.search("auto", data=rows, test=shops["test"], **SMALL, output="s")
    kept = Path("s/frames/the DataFrame.parquet").read_bytes()
    with pytest.raises(tuneyard.InputError, match="data has changed"):
        tuneyard.search(resume="s", data=rows.assign(age=rows["age"] + 1), debug=True)
    assert Path("s/frames/the DataFrame.parquet").read_bytes() == kept
    tuneyard.search(resume="s", data=rows.set_axis(rows.index + 5), trials=2, debug=True)

    Path("s/frames/the DataFrame.parquet").unlink()
    with pytest.raises(tuneyard.InputError, match="no copy of the DataFrame"):
        tuneyard.search(resume="s", debug=True)
    tuneyard.search(resume="s", data=rows, debug=True)
    assert len(tuneyard.search(resume="s", debug=True).dataframe()) == 2


def test_search_on_s3_keeps_the_frame_of_its_space(shops, bucket):
    Path("mine.py").write_text(
        "import copy, pandas, tuneyard.search_spaces.auto as auto\n"
        "SPACE = copy.copy(auto.SPACE)\n"
        "SPACE.flags = SPACE.flags | {'data': pandas.read_pickle('rows.pickle')}\n"
    )
    shops["data"].to_pickle("rows.pickle")
    tuneyard.search("mine.py", **SMALL, output=f"{bucket}/s")
    tuneyard_run("--resume", f"{bucket}/s", "--trials", 2, "--debug")
    assert len(status(f"{bucket}/s")["trials"]) == 2


def test_model_reads_each_kind_of_column_as_its_search_did(recwarn):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 4, 200)
    kinds = {
        "codes": pd.Categorical([10, 20, None, 5]),
        "bands": pd.cut([0, 1, 2, 3], 4),
        "gaps": pd.array([True, False, None, True]),
        "mixed": np.array([1, "x", datetime.date(2020, 1, 1), None]),
        "zoned": pd.date_range("2020-01-01", periods=4, freq="40D", tz="Asia/Tokyo"),
        "lists": pd.Series([[1], [1, 2], [], [3]]).array,
        "sparse": pd.arrays.SparseArray([0, 0, 1, 2]),
        0: np.arange(4.0),
        ("a", "b"): np.array([2**70, 1, 2, 3]),
    }
    rows = pd.DataFrame({name: cells[level] for name, cells in kinds.items()})
    rows.index = pd.MultiIndex.from_arrays([rng.random(200), level], names=["share", None])
    rows["rent"] = level + rows.index.get_level_values("share")
    results = tuneyard.search("auto", data=rows, val=rows, **SMALL)
    predicted = tuneyard.load(results.folder).predict(rows)
    assert predicted.index.equals(rows.index) and not recwarn.list
    error = np.sqrt(np.mean((predicted["prediction"] - rows["rent"]) ** 2))
    assert error == pytest.approx(results.best.metrics["val_rmse"], rel=1e-3) and error < 0.05


def test_text_space_takes_a_frame(reviews_csv, tiny_model):
    rows = pd.read_csv(reviews_csv)[["text", "label"]].set_axis([0, 1], axis=1)
    flags = {"model_name_or_path": tiny_model, "trials": 1, "stop": 1, "mlflow": "off"}
    flags |= {"first_sequence": 0, "label": 1}
    results = tuneyard.search("text", data=rows, **flags, debug=True)
    model = tuneyard.load(results.folder)
    pickled, expected = pickle.dumps(model), model.predict(rows[:5])
    shutil.rmtree(results.folder)
    pd.testing.assert_frame_equal(pickle.loads(pickled).predict(rows[:5]), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.rename(columns={"age": "area"}), 'has two columns named "area"'),
        (lambda rows: rows.drop(columns="rent"), '^the DataFrame has no column "rent"'),
        (lambda rows: rows[:0], "^the DataFrame has no rows"),
        (lambda rows: rows["age"], "a file or a pandas DataFrame, not a Series"),
    ],
)
def test_unusable_frame_is_refused_before_anything_is_created(shops, change, message):
    with pytest.raises(tuneyard.InputError, match=message):
        tuneyard.search("auto", data=change(shops["data"]), **SMALL)
    assert not list(Path().iterdir())


def test_pickled_model_holds_its_own_files_alone_and_never_another_model(shops):
    results = tuneyard.search("auto", **shops, **SMALL, output="s")
    Path("s/best/mine.csv").write_text("a-private-note")
    model = tuneyard.load("s")
    pickled, expected = pickle.dumps(model), model.predict(shops["test"])
    assert b"a-private-note" not in pickled
    shutil.rmtree(results.folder)
    tuneyard.search("auto", data=shops["val"], **SMALL, output="s")
    with pytest.raises(tuneyard.InputError, match="changed since the model was loaded"):
        pickle.dumps(model)

    twice = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    gc.collect()
    pd.testing.assert_frame_equal(twice.predict(shops["test"]), expected)


def test_notebooks_show_the_best_trials_with_users_text_as_text():
    space = tuneyard.SearchSpace(
        lambda config: {"loss": len(config["<i>"])}, {"<i>": tune.choice(["<script>", "<b>"])}
    )
    results = tuneyard.search(space, metric="loss", mlflow="off", debug=True)
    table = ElementTree.fromstring(results._repr_html_())
    rows = [[cell.text for cell in row] for row in table.iter("tr")]
    assert [row[2:] for row in rows] == [
        ["loss", "config/<i>"],
        ["3.0", "<b>"],
        ["8.0", "<script>"],
    ]
    with pytest.raises(tuneyard.InputError, match="search of a table"):
        results.importance()
