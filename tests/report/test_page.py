"""report.html, as a file and in a browser."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.browser import browser
from support.journals import review_of, stored
from support.simulation import make_folder, simulate

from tuneyard.cli.main import run
from tuneyard.core.domains import Choice, Range
from tuneyard.core.s3 import place
from tuneyard.data.metrics import confusion
from tuneyard.report.curves import learning_curves
from tuneyard.report.page import report_page, write_report
from tuneyard.spec.search_spec import Code

pytestmark = pytest.mark.usefixtures("no_flushing")

AWKWARD = ["<b>bold</b>", "</script>", "$x$", "%{y}", "&amp;", "<!--", "{{ 1 }}"]
METRIC, SETTING = "val_<i>%{x}", "<u>$w$</u>"


def figures(page):
    found = json.loads(re.search(r'id="plots"[^>]*>(.*?)</script>', page)[1])["figures"]
    assert set(found) == set(re.findall(r'class="plot" id="(\w+)"', page))
    return found


@pytest.fixture(scope="module")
def awkward_page(tmp_path_factory):
    """A report in which every name is markup in one language or another."""
    params = {SETTING: Choice(values=AWKWARD), "lr": Range(low=1e-4, high=1, log=True)}
    trials = [
        (
            {SETTING: AWKWARD[n % 7], "lr": 0.5**n},
            [20, (n - 4.2) ** 2],
            "pruned" if n > 8 else "stop",
        )
        for n in range(12)
    ]
    trials.append(({SETTING: "$x$", "lr": 1}, [], "failed"))
    truth = np.arange(70) % 7
    exported = {
        "fit": confusion(truth, truth // 2, AWKWARD),
        "baselines": {"%{y}<b>": {"val": {METRIC: 3}}},
    }
    fields = {"params": params, "metric": METRIC, "stop": 2, "data": {"data": "/<b>$x$.csv"}}
    review = review_of(
        trials, exported=exported, code=Code(trainable="m:T", kind="keras"), **fields
    )
    review.records[-3].error = "ValueError: <img src=x>"
    folder = stored(review, tmp_path_factory.mktemp("page") / "<b> it's $x$")
    write_report(folder)
    file = folder.report
    with browser() as chromium:
        page = chromium.new_context(
            offline=True, viewport={"width": 1280, "height": 900}
        ).new_page()
        page.events = []
        page.on("request", lambda r: r.url.startswith("data:") or page.events.append(r.url))
        page.on("console", lambda m: m.type == "error" and page.events.append(m.text))
        page.on("pageerror", lambda error: page.events.append(error))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page


@pytest.mark.slow
def test_page_draws_every_plot_offline_with_no_request_and_no_error(awkward_page):
    assert awkward_page.events == [awkward_page.url]
    drawn = awkward_page.eval_on_selector_all(".plot:has(.trace)", "all => all.map(p => p.id)")
    assert drawn == ["curves", "progress", "parallel", "importance", "time", "fit", "mistakes"]


@pytest.mark.slow
def test_names_stay_text_in_the_page_and_in_the_plots(awkward_page):
    def texts(selector):
        return awkward_page.locator(selector).all_text_contents()

    assert METRIC in texts("h1")[0] and texts(".where b") == ["<b> it's $x$"]
    assert {*AWKWARD, SETTING, METRIC} <= {*texts("#leaderboard td, #leaderboard th")}
    assert texts("summary") == ["Trial 12 failed: ValueError: <img src=x>"]
    assert set(AWKWARD) <= set(texts("#parallel .annotation-text"))
    assert [text.split()[0] for text in texts("#fit .ytick")][:6] == AWKWARD[:6]
    assert texts("#curves .ytitle") == [METRIC] and SETTING in texts("#importance .ytick")
    assert "%{y}<b>" in texts("#progress .legendtext")
    awkward_page.evaluate("Plotly.Fx.hover('progress', [{curveNumber: 1, pointNumber: 0}])")
    assert texts("#progress .hovertext") == ["%{y}<b>: 3.000"]


@pytest.mark.slow
def test_leaderboard_sorts_by_value_with_the_unscored_last(awkward_page):
    def trials_by(heading):
        awkward_page.locator("#leaderboard th").get_by_text(heading, exact=True).click()
        cells = awkward_page.locator("#leaderboard td:nth-child(2)").all_text_contents()
        return list(map(int, cells))

    assert trials_by("lr")[:11] == list(range(11, 0, -1))
    best_first, worst_first = trials_by(METRIC), trials_by(METRIC)
    assert best_first[:3] == [4, 5, 3] and worst_first[-4:] == [3, 5, 4, 12]


@pytest.mark.parametrize("reports", [0, 5, None])
def test_a_search_has_a_report_at_any_stage(tmp_path, reports):
    folder = make_folder(tmp_path / "s")
    write_report(folder)
    assert "before any trial had a score" in folder.report.read_text()
    simulate(folder, reports=reports)
    write_report(folder)
    page = folder.report.read_text()
    assert (f"--resume {folder.path}" in page) == (reports is not None)
    assert ("curves" in figures(page)) == (reports != 0)
    assert ("importance" in figures(page)) == (reports is None)


def test_a_search_with_no_winner_still_shows_its_curves():
    page = report_page(review_of([({"x": 0.5, "width": [1]}, [3, 9, None], "diverged")]))
    assert list(figures(page)) == ["curves", "time"]


@pytest.mark.slow
def test_a_long_searchs_curves_are_thinned_but_keep_their_best():
    scores = [2.0] * 500
    scores[250] = 1.5
    review = review_of([({"x": 0.5, "width": [1]}, scores)] * 200, stop=500)
    lines = learning_curves(review).figure["data"][0]
    assert len(lines["y"]) < 45_000 and lines["y"].count(1.5) == 199


def test_old_folder_gets_a_report_without_frameworks_ray_or_its_data(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "releases/format1/table", "old")
    script = (
        "import sys; from tuneyard.cli.main import run; assert run(['report', 'old/best']) == 0;"
        "print({'keras', 'torch', 'ray', 'plotly', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "Wrote old/report.html\nset()\n", done.stderr
    assert "This folder holds no summary of them." in Path("old/report.html").read_text()


def test_report_explains_what_it_cannot_do(tmp_path, capsys):
    make_folder(tmp_path / "s")
    (tmp_path / "s/report.html").mkdir()
    assert [run(["report", *words]) for words in (["s"], ["s", "--open"], ["t"])] == [2, 2, 2]
    errors = capsys.readouterr().err
    assert "cannot be written" in errors and "no flag --open" in errors and "not exist" in errors
    assert sorted(path.name for path in (tmp_path / "s").iterdir()) == ["report.html", "spec.json"]


@pytest.mark.slow
def test_report_of_a_search_on_s3_is_written_there(bucket):
    folder = make_folder(place(f"{bucket}/s"), trials=2, stop=1)
    with folder.lock():
        simulate(folder)
    assert run(["report", f"{bucket}/s"]) == 0
    page = (folder.path / "report.html").read_bytes().decode()
    assert "curves" in figures(page) and f"confirm {bucket}/s" in page
