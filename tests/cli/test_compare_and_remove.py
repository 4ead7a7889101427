import io
import json
from pathlib import Path

import pytest
from support.journals import review_of, stored
from support.simulation import make_folder, simulate

from tuneyard.cli.main import run
from tuneyard.core.s3 import place
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.usefixtures("no_flushing")

DATA = {"data": "/rows.csv", "target": ["y"]}


def made(name, scores, **fields):
    exported = {"test": {"loss": 0.75}, "baselines": {"trivial": {"val": {"val_loss": 9.0}}}}
    trials = [({"x": score / 10, "width": [1]}, [score + 1, score]) for score in scores]
    fields = {"fingerprint": "abc", "data": DATA} | fields
    return stored(review_of(trials, exported=exported, **fields), Path(name))


def compared(capsys, *words):
    assert run(["compare", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_compare_sets_winners_baselines_and_differences_side_by_side(capsys):
    made("first", [4, 3])
    made("<b>second", [5, 2, 6], stop=20)
    found = compared(capsys, "first", "<b>second")
    assert found["comparable"] and found["differences"] == {"stop": ["9", "20"]}
    assert [one["best"]["config"]["x"] for one in found["searches"]] == [0.3, 0.2]
    assert found["searches"][0]["best_so_far"] == [[2.5, 4], [5, 3]]
    assert not Path("comparison.html").exists()

    assert run(["compare", "first", "<b>second"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "<b>second has the best val_loss, 2.000" in said and "time 7 s 10 s" in said
    assert "test loss 0.7500 0.7500" in said and "val_loss, trivial baseline 9.000" in said
    page = Path("comparison.html").read_text()
    assert page.count('"shape":"hv"') == 2 and "<b>second" not in page


@pytest.mark.parametrize(
    ("fields", "differ"),
    [
        ({"fingerprint": "other"}, ["data"]),
        ({"data": DATA | {"target": ["z"]}}, ["data"]),
        ({"seed": 1}, ["split"]),
        ({"data": DATA | {"split": "group:day"}}, ["split"]),
        ({"data": DATA | {"cv": 5}, "metric": "val_mae"}, ["split", "metric"]),
        ({"data": DATA | {"data": "/moved.csv", "drop": ["x"], "cv": 1, "val_size": 0.1}}, []),
    ],
)
def test_compare_says_when_scores_cannot_be_compared(capsys, fields, differ):
    made("first", [4])
    made("second", [3], **fields)
    found = compared(capsys, "first", "second")
    assert (found["differ_in"], found["comparable"]) == (differ, not differ)
    assert ("cannot be compared" in found["verdict"]) == bool(differ)


def test_compare_tells_a_regression_from_a_classification(capsys):
    made("classes", [4])
    trials = [({"x": 0.5, "width": [1]}, [{"val_loss": 1, "val_rmse": 1}])]
    stored(review_of(trials, fingerprint="abc", data=DATA), Path("numbers"))
    assert compared(capsys, "classes", "numbers")["differ_in"] == ["task"]


def test_compare_needs_two_searches_but_no_scores(capsys):
    made("first", [4])
    assert run(["compare", "first", "./first/"]) == run(["compare", "first", "absent"]) == 2
    make_folder(Path("empty"))
    assert run(["compare", "first", "empty", "--output", "first/spec.json"]) == 2
    assert run(["compare", "empty", "first"]) == 0


@pytest.mark.parametrize(
    ("typed", "code", "gone"), [("y\n", 0, True), ("\n", 0, False), ("", 2, False)]
)
def test_remove_shows_what_it_frees_and_asks(monkeypatch, capsys, typed, code, gone):
    simulate(folder := make_folder(Path("s"), mlflow="sqlite:////elsewhere/mlflow.db"))
    folder.report.write_bytes(b"x" * 2_000_000)
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert (run(["remove", "s"]), Path("s").exists()) == (code, not gone)
    said = capsys.readouterr().out
    assert "2.0 MB  report.html" in said and "stay in MLflow at sqlite:////elsewhere" in said


def test_remove_follows_no_link(capsys):
    simulate(folder := make_folder(Path("s")))
    Path("kept").mkdir()
    Path("kept/rows.csv").write_bytes(b"x" * 2_000_000)
    for link in (folder.path / "link", folder.best / "link"):
        link.symlink_to(Path("kept").absolute())
    Path("shortcut").symlink_to("s")
    assert run(["remove", "shortcut", "--yes"]) == 2 and folder.exists()
    assert run(["remove", "s", "--yes"]) == 0
    assert sorted(map(str, Path("s").rglob("*"))) == ["s/best", "s/best/link", "s/link"]
    assert Path("kept/rows.csv").exists()
    assert "MB" not in capsys.readouterr().out


def test_remove_refuses_a_running_search_and_what_is_no_search():
    simulate(folder := make_folder(Path("results/s")))
    Path("api").mkdir()
    Path("api/spec.json").write_text('{"openapi": "3.1"}')
    before = sorted(Path().rglob("*"))
    for words in (["results"], ["results/s/best"], ["api"], ["absent"], ["."], []):
        assert run(["remove", *words, "--yes"]) == 2
    assert sorted(Path().rglob("*")) == before
    with folder.lock():
        assert run(["remove", "results/s", "--yes"]) == 2
    simulate(make_folder(folder.path / "inner"))
    assert run(["remove", "results/s", "--yes"]) == 2
    assert folder.read_state().winner


@pytest.mark.slow
def test_searches_on_s3_are_compared_and_one_is_removed_without_its_namesakes(bucket, capsys):
    first, second = f"{bucket}/s", f"{bucket}/s-2"
    for address in (first, second):
        simulate(make_folder(place(address), trials=2))
    assert compared(capsys, first, second)["comparable"]
    with SearchFolder.find(first).lock():
        assert run(["remove", first, "--yes"]) == 2
    assert run(["remove", first, "--yes"]) == 0
    assert "kB  journal" in capsys.readouterr().out
    assert not place(first).exists() and SearchFolder.find(second).read_state().export
