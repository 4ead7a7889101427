"""Which search a row is, and how it shows in the results."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.browser import browser_page

from tuneyard.launch.design.results import Measures, Outcome, lines, publish, results_page

pytestmark = pytest.mark.slow

GRID = [{"dataset_size": size, "num_nodes": nodes} for size in (60, 120) for nodes in (1, 2)]


def folders(planned):
    return [run.folder.path.name for run in planned[1].runs]


def finished(runs):
    def measures(row):
        seconds = row.dataset_size / row.num_nodes
        scores = {"metric": "val_accuracy", "test_score": row.number / 10}
        return Measures("finished", **scores, train_seconds=seconds, rows_per_second=row.num_nodes)

    return [Outcome(run, measures(run.row), {"lr": 0.001}) for run in runs]


def test_a_row_keeps_its_search_wherever_it_and_its_files_move(plan, reviews_csv, tiny_model):
    first, second = folders(plan({}, {"epochs": 2}))
    moved = {
        "dataset_name": shutil.copy(reviews_csv, "moved.csv"),
        "automodel_name": shutil.copytree(tiny_model, "moved"),
    }
    remarks = {"owner": "Ana", "warmup": 0.1}
    added, *others = folders(plan({"epochs": 3}, {"epochs": 2} | moved, remarks))
    assert others == [second, first] and added not in others


def test_whatever_changes_a_measurement_makes_another_search(plan, tiny_decoder):
    rows = [{}, {}, {"dataset_size": 61}, {"num_nodes": 2}, {"epochs": 2}, {"lr": 0.01}]
    rows += [{"per_device_train_batch_size": 4}, {"automodel_name": tiny_decoder}]
    names = folders(plan(*rows))
    for flag in ({"seed": "1"}, {"cpu": "2"}, {"max_length": "16"}, {"metric": "val_f1"}):
        names += folders(plan(**flag))
    names += folders(plan(label_smoothing="0.2"))
    assert len(set(names)) == len(rows) + 5


def test_a_cell_comes_before_a_flag_and_the_batch_is_per_device(plan):
    runs = plan({"lr": 0.5, "num_nodes": 2}, {}, learning_rate="0.25", gpu="4")[1].runs
    assert [(run.flags["lr"], run.flags["batch_size"]) for run in runs] == [(0.5, 64), (0.25, 32)]


def test_other_columns_are_carried_and_formulas_stay_text(plan, tmp_path):
    design, planned = plan({"=note": "=1+1", "state": "Ohio", "code": "007", "learning_rate": ""})
    publish(design, finished(planned.runs), tmp_path)
    (row,) = pd.read_csv("results.csv", dtype=str).to_dict("records")
    expected = {"'=note": "'=1+1", "given_state": "Ohio", "code": "007", "state": "finished"}
    assert (expected | {"learning_rate": "0.001", "global_batch_size": "8"}).items() <= row.items()


def test_a_line_joins_rows_that_differ_in_one_thing(plan):
    outcomes = finished(plan(*GRID, GRID[0] | {"epochs": 2})[1].runs)
    by_size = {k: [o.run.row.number for o in v] for k, v in lines(outcomes, "dataset_size").items()}
    assert by_size == {
        ("1 node", "1 epoch"): [1, 3],
        ("2 nodes", "1 epoch"): [2, 4],
        ("1 node", "2 epochs"): [5],
    }


def test_rows_with_one_global_batch_are_one_line_across_the_nodes(plan):
    rows = [{"num_nodes": nodes, "per_device_train_batch_size": 8 // nodes} for nodes in (1, 2, 4)]
    outcomes = finished(plan(*rows)[1].runs)
    assert lines(outcomes, "num_nodes") == {(): outcomes}


def test_the_plot_draws_offline_and_names_stay_text(plan, reviews_csv):
    name = shutil.copy(reviews_csv, "<b>%{x}.csv")
    outcomes = finished(plan(*GRID, {"dataset_name": name})[1].runs)
    Path("results.html").write_text(results_page("<i>plan</i>.csv", outcomes), encoding="utf-8")
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("results.html").absolute().as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert page.inner_text("h1") == "<i>plan</i>.csv"
        assert f"{name}, 1 node" in page.locator("#dataset_size .legendtext").all_text_contents()
        assert page.locator(".scatterlayer .point").count() == 5 * 3 * 2
        figures = json.loads(page.text_content("#plots"))["figures"]
    times = [t for t in figures["num_nodes"]["data"] if (t["yaxis"], t["mode"]) == ("y2", "lines")]
    assert [(line["x"], line["y"]) for line in times[:2]] == [
        ([1, 2], [60, 30]),
        ([1, 2], [120, 60]),
    ]
    assert len(requests) == 1
