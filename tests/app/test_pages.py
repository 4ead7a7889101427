"""The real `ui` command, in headless Chromium."""

import io
import json
import os
import pickle
import re
import shutil
import signal
import socket
from pathlib import Path

import pandas as pd
import psutil
import pytest
from playwright.sync_api import expect
from support.app import (
    box,
    mlflow_link,
    mode,
    pick,
    press,
    serving,
    settle,
    state,
    take,
    upload,
    visit,
    wait_until,
    write,
)
from support.browser import browser
from support.journals import review_of, stored
from support.running import ROOT, SPACES, WALK, status, tuneyard_run

from tuneyard import load
from tuneyard.cli.main import run
from tuneyard.decisions.records import Steered
from tuneyard.service.steering import send
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

MARKUP = "![x](http://127.0.0.1:9/x.png) <img src=x> **b** `c` $d$ :red[e] :smile: www.f.org"


@pytest.fixture(scope="module")
def chromium():
    with browser() as started:
        yield started


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The app's working folder, with modules that must not be taken for the libraries'."""
    folder = tmp_path_factory.mktemp("app")
    for name in ("streamlit", "uvicorn"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    return folder


@pytest.fixture(scope="module")
def app(chromium, home):
    with serving(home, "--mlflow", "off") as served:
        yield served


@pytest.fixture(scope="module")
def tabs(chromium):
    """They share a cache, since Streamlit's scripts are slow to load."""
    return chromium.new_context(viewport={"width": 1366, "height": 1600})


@pytest.fixture
def page(tabs):
    """It may ask nothing of any other server."""
    page, asked = tabs.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    yield page
    crashed = page.get_by_test_id("stException").all_inner_texts()
    page.close()
    assert not crashed
    assert len({url.split("/")[2] for url in asked if url.startswith("http")}) == 1


def command_on(page):
    return " ".join(page.get_by_test_id("stCode").last.inner_text().replace("\\\n", "").split())


def expect_in_command(page, words):
    """The page may still be drawn for the step before, so this looks until it is not."""
    expect(page.get_by_test_id("stCode").last).to_contain_text(
        re.compile(r"[\s\\]+".join(map(re.escape, words.split())))
    )
    settle(page)


def assert_only_text(page):
    main = page.get_by_test_id("stMain")
    assert main.locator("img, .katex, a[href*='f.org']").count() == 0
    assert main.locator("strong", has_text=re.compile("^b$")).count() == 0


def test_a_search_goes_from_the_form_to_a_prediction(app, home, page):
    visit(page, app.link(more="--debug --dataset_size 300"))
    take(page, "Columns to predict", "raining")
    take(page, "Columns to leave out", "precip")
    mode(page, "Epochs", "Fixed")
    write(page, "Epochs", 2)
    mode(page, "Layers", "Fixed")
    write(page, "Trials", "many")
    expect(page.get_by_role("alert").first).to_contain_text('“Trials” cannot be "many"')
    write(page, "Trials", 2)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_in_command(page, "auto --target raining --drop precip --stop 2 --layers '[128,128]'")

    press(page, "Start search")
    expect(state(page)).to_have_text("finished")
    (folder,) = (home / "results").glob("auto-*")
    found = status(folder)
    assert [len(trial["history"]) for trial in found["trials"]] == [2, 2]
    won = "An ensemble of 2 trials" if found["ensemble"] else f"Trial {found['best']['trial']}"
    expect(page.get_by_text(f"{won} wins with")).to_be_visible()
    expect(page.get_by_test_id("stDataFrame").locator("tbody tr")).to_have_count(2)

    page.get_by_role("tab", name="Try the winner").click()
    expect(box(page, "origin")).to_have_value("EWR")
    press(page, "Predict")
    answer = page.locator(".ty-prediction .ty-figure")
    expect(answer).to_have_text([re.compile("^(yes|no)$"), re.compile("%$")])
    rows = pd.read_csv(ROOT / "data/samples/weather.csv.gz", nrows=3).to_csv(index=False)
    file = {"name": "new.csv", "mimeType": "text/csv", "buffer": rows.encode()}
    with page.expect_response(re.compile("upload_file")):
        page.locator("input[type=file]").set_input_files(file)
    settle(page)
    press(page, "Predict the file")
    with page.expect_download() as download:
        press(page, "Download predictions.csv")
    predicted = pd.read_csv(io.BytesIO(download.value.path().read_bytes()))
    typed = [predicted["prediction"][0], f"{predicted['confidence'][0]:.1%}"]
    assert len(predicted) == 3 and answer.all_inner_texts() == typed


def test_a_copied_address_restores_the_form_without_its_secrets(app, page):
    linked = {"space": "text", "model_name_or_path": "me/bert", "label": "label", "push": "me/it"}
    linked |= {"on": "sagemaker", "role": "Trainer", "bucket": "runs", "spot": "true"}
    visit(page, app.link(**linked, batch_size="[8,16]", grace_period=1, stop=3))
    mode(page, "Learning rate", "Range")
    write(page, "Learning rate: from", "1e-6")
    token = "sesame-sesame-sesame"
    page.get_by_label("Hub token", exact=True).fill(token)
    write(page, "Job name", token)  # Pasted into the wrong box too.
    expect(page.get_by_role("alert").first).to_contain_text("looks like a secret")
    assert page.get_by_label("Hub token", exact=True).get_attribute("type") == "password"
    address, command = page.url, command_on(page)
    assert "sesame" not in address + command
    assert "sagemaker text" in command and "--lr 'loguniform(1e-6,0.0004)'" in command

    visit(page, address)
    assert (page.url, command_on(page)) == (address, command)
    expect(box(page, "Learning rate: from")).to_have_value("1e-6")
    expect(box(page, "Train batch size: choices")).to_have_value("8,16")
    expect(box(page, "IAM role")).to_have_value("Trainer")
    expect(page.get_by_role("checkbox", name="Spot instances")).to_be_checked()
    expect(page.get_by_label("Hub token", exact=True)).to_have_value("")


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_link_loads_no_pickle_or_python_file_until_a_button_is_pressed(app, home, page):
    sprung = home / "sprung"
    (home / "rows.pkl").write_bytes(pickle.dumps(Trap(sprung)))
    (home / "mine.py").write_text(f"open({str(sprung)!r}, 'w')")
    for linked in ({"space": "mine.py"}, {"data": "rows.pkl", "val": "rows.pkl"}):
        visit(page, app.link(**linked))
        expect(page.get_by_text("Check and Start run the code in")).to_be_visible()
    assert not sprung.exists()
    press(page, "Read its columns")
    expect(page.get_by_role("alert").first).to_contain_text("rows.pkl")
    assert sprung.exists()


def test_column_names_and_errors_stay_text_in_the_form(app, home, page):
    pd.DataFrame({MARKUP: [MARKUP, "b"], "y": [1, 2]}).to_csv(home / "odd.csv", index=False)
    visit(page, app.link(data="odd.csv", target=MARKUP, drop="nope", trials=MARKUP))
    expect(page.locator(".ty-preview th").first).to_have_text(MARKUP)
    expect(page.get_by_role("alert").filter(has_text=f'be "{MARKUP}"').first).to_be_visible()
    expect(page.get_by_role("alert").filter(has_text='no column "nope"').first).to_be_visible()
    assert_only_text(page)


def test_a_strangers_search_is_shown_as_text_and_its_code_is_not_run(app, home, page):
    name = "![x](y) **b** `c` :smile: www.f.org"
    folder = shutil.copytree(ROOT / "tests/releases/format1/plain", home / "results" / name)
    (folder / "code/walk.py").write_text(f"open({str(folder / 'sprung')!r}, 'w')")
    for file in (folder / "spec.json", folder / "journal/000001.jsonl"):
        file.write_text(file.read_text().replace('"lr"', json.dumps(MARKUP)))
    visit(page, app.link("searches"))
    assert_only_text(page)
    press(page, name)
    expect(state(page)).to_have_text(status(folder)["state"])
    expect(page.locator(".ty-chip").first).to_contain_text(MARKUP)
    page.get_by_role("tab", name="Plots").click()
    expect(page.locator(".js-plotly-plot").first).to_contain_text("val_loss")
    assert_only_text(page)
    assert not (folder / "sprung").exists()


def test_a_pbt_search_shows_its_ancestry_and_each_trials_log_as_text(app, home, page):
    flags = ["--schedule", "pbt", "--trials", 3, "--output", home / "evolved", "--debug"]
    assert run([str(word) for word in (SPACES / "walk_function.py", *flags)]) == 0
    (home / "evolved/logs/t3.log").write_text(f"1%\r100%\n\x1b[31m{MARKUP}\x1b[0m\n```\n")
    visit(page, app.link("searches", search="evolved"))
    expect(page.get_by_text("The winner's ancestry")).to_be_visible()
    expect(page.get_by_role("button", name="Extend")).to_be_visible()
    expect(page.get_by_role("button", name="Confirm")).to_have_count(0)
    page.get_by_role("tab", name="Log").click()
    expect(page.get_by_text("Trial 0 has printed nothing.")).to_be_visible()
    pick(page, "Output of", "Trial 3")
    expect(page.get_by_test_id("stCode")).to_have_text(f"100% {MARKUP} ```")
    assert_only_text(page)


WINES = b"alphabet,sulphates,pH,quality\n" + b"".join(
    b"%d,0.%d,3.%d,%d\n" % (n % 3, n % 7, n % 9, n % 4) for n in range(60)
)


def test_uploads_are_searched_and_kept_apart_whatever_their_names(app, home, page):
    visit(page, app.link(more="--debug --family lightgbm", trials=1, stop=1, output="uploaded"))
    mode(page, "Data", "File")
    page.get_by_text("Validation, test and file format").click()
    names = ["../../wines.csv", "../../wines.csv", "a=b,c.csv"]
    contents = [WINES, WINES + b"1,0.1,3.1,2\n", WINES + b"2,0.1,3.1,2\n"]
    labels = ["Training file", "Validation file", "Test file"]
    for label, name, content in zip(labels, names, contents, strict=True):
        file = (home / upload(page, label, name, content)).resolve()
        assert file.parents[1] == home / "uploads" and file.read_bytes() == content
    expect(page.locator(".ty-preview th").nth(2)).to_have_text("pH")
    write(page, "Columns to predict", "pH")
    press(page, "Start search")
    expect(state(page)).to_have_text("finished")
    assert status(home / "uploaded")["data"]["test_rows"] == 61
    assert run(["--resume", str(home / "uploaded"), "--debug"]) == 0

    page.get_by_role("tab", name="Try the winner").click()
    page.get_by_text("With each number's 90% interval").click()
    choose_file(page, "Or a file of rows, in any format that a search reads", "new.csv", WINES)
    press(page, "Predict the file")
    with page.expect_download() as download:
        press(page, "Download predictions.csv")
    predicted = pd.read_csv(download.value.path())
    assert (predicted["prediction_low"] < predicted["prediction_high"]).all()


def test_a_typed_name_is_taken_exactly_with_enter_or_without(app, home, page):
    (home / "wines.csv").write_bytes(WINES)
    visit(page, app.link(data="wines.csv"))
    write(page, "Columns to predict", "pH")
    expect_in_command(page, "--target pH")
    box(page, "Columns to leave out").fill("alphabet")
    page.get_by_role("heading", name="Data").click()
    expect_in_command(page, "--drop alphabet")
    take(page, "Columns to leave out", "sulphates")
    expect_in_command(page, "--target pH --drop alphabet,sulphates")
    # The lists that are left take no typing, so none can be dropped.
    for closed in page.get_by_role("combobox").filter(visible=True).all():
        closed.press_sequentially("ra")
        expect(closed).to_have_value("")
        closed.press("Escape")


def test_a_bad_value_in_extend_or_confirm_is_named_by_its_box_and_starts_nothing(app, home, page):
    flags = ["--schedule=grid", "--lr=[0.1,0.2]", "--stop=3", "--debug", f"--output={home}/grid"]
    assert run([str(WALK), *flags]) == 0
    visit(page, app.link("searches", search="grid"))
    press(page, "Extend")
    for label, typed, message in [
        ("Most epochs (now 3)", "2", "can only be extended"),
        ("Most epochs (now 3)", "many", '“Most epochs” cannot be "many"'),
    ]:
        good = box(page, label).input_value()
        write(page, label, typed)
        press(page, "Extend the search")
        expect(page.get_by_role("alert")).to_contain_text([message, "Mend the value above"])
        write(page, label, good)
    page.keyboard.press("Escape")
    press(page, "Confirm")
    write(page, "Seeds for each", 1)
    expect(page.get_by_role("alert")).to_contain_text("at least 2")
    assert len(SearchFolder(home / "grid").read_state().runs) == 1
    page.keyboard.press("Escape")
    press(page, "Steer")
    write(page, "New values", "[0.1,0.2,0.3]")
    press(page, "Steer the search")
    expect(page.get_by_role("status")).to_contain_text("It is not running")
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()


def test_a_running_search_is_narrowed_and_one_of_its_trials_is_stopped(app, home, page):
    folder = SearchFolder(home / "steered")
    flags = ["--pause=0.05", "--schedule=random", "--stop=9999", "--concurrency=1"]
    tuneyard_run(WALK, *flags, "--output", folder.path, "--detach")
    try:
        visit(page, app.link("searches", search="steered"))
        expect(state(page)).to_have_text("running")
        press(page, "Steer")
        write(page, "New values", "fast")
        expect(page.get_by_role("alert")).to_contain_text("“New values” takes numbers")
        box(page, "New values").fill("loguniform(0.1,")
        send(folder, Steered(by=MARKUP, trials=5))  # Another user, while this one types.
        expect(page.get_by_text(f"UTC: {MARKUP} set trials: 5.")).to_be_visible()
        page.keyboard.type("0.11)")
        press(page, "Steer the search")
        expect(page.get_by_role("status")).to_contain_text("set lr:")
        press(page, "Steer")
        pick(page, "Trial to stop", "Trial 0")
        expect_in_command(page, "stop steered --trial 0")
        press(page, "Stop the trial")
        expect(page.get_by_role("status")).to_contain_text("stopped trial 0")
        assert_only_text(page)
        wait_until(lambda: len(status(folder.path)["trials"]) == 2)
        page.get_by_role("tab", name="Log").click()
        expect(page.get_by_test_id("stCode")).to_contain_text("stopped trial 0")
    finally:
        send(folder, Steered(stop="search"))
    first, second = status(folder.path)["trials"]
    assert first["state"] == "stopped" and 0.1 <= second["config"]["lr"] <= 0.11
    assert folder.read_state().spec.trials == 5


def test_a_teams_place_is_listed_with_its_owners_and_s3_waits_for_consent(app, page, tmp_path):
    def add(name, owner):
        stored(review_of([({"x": 0.5, "width": [1]}, [1])], owner=owner), tmp_path / name)

    add("ann/first", MARKUP)
    visit(page, app.link("searches", place="s3://team/searches"))
    expect(page.get_by_text("This link names a place on S3")).to_be_visible()
    visit(page, app.link("searches"))
    write(page, "Elsewhere", tmp_path)
    expect(page.get_by_text(MARKUP)).to_be_visible()
    assert_only_text(page)
    assert "place=" in page.url
    add("bob/second", "bob")
    press(page, "bob/second")
    expect(state(page)).to_have_text("finished")


def test_searches_are_filtered_sorted_compared_and_removed(app, home, page):
    for name, score, padding in [("kiwi-a", 3, 0), ("kiwi-b", 1, 0), ("kiwi-c", 2, 3_000_000)]:
        trials = [({"x": score / 10, "width": [1]}, [{"val_loss": score, "size": 1}])]
        made = review_of(trials, further_objectives={"size": "min"}, stop=score)
        (stored(made, home / "results" / name).path / "report.html").write_bytes(b"x" * padding)
    visit(page, app.link("searches"))
    write(page, "Filter", "kiwi finished")
    rows = page.locator(".st-key-searches").get_by_role("button")
    mode(page, "Sort by", "Best")
    expect(rows).to_have_text(["kiwi-b", "kiwi-c", "kiwi-a"])
    mode(page, "Sort by", "Size")
    expect(rows.first).to_have_text("kiwi-c")
    expect(page.get_by_text("3.0 MB")).to_be_visible()
    for name in ("kiwi-a", "kiwi-c"):
        page.locator("label", has=page.get_by_role("checkbox", name=f"Tick {name}")).click()
        settle(page)
    press(page, "Compare")
    expect(page.get_by_text("kiwi-c has the best val_loss, 2.000")).to_be_visible()
    expect(page.locator(".js-plotly-plot .legendtext")).to_have_text(["kiwi-a", "kiwi-c"])
    expect(page.locator(".ty-table tr", has_text="stop")).to_have_text("stop32")

    visit(page, app.link("searches", search="results/kiwi-c"))
    expect(page.get_by_text("The Pareto front")).to_be_visible()
    press(page, "Remove")
    expect(page.get_by_text("This frees 3.0 MB")).to_be_visible()
    assert (home / "results/kiwi-c").exists()
    press(page, "Remove the search")
    expect(page.get_by_role("status")).to_have_text("Removed results/kiwi-c.")
    expect(page.get_by_role("button", name="kiwi-a")).to_be_visible()
    assert sorted(path.name for path in home.glob("results/kiwi*")) == ["kiwi-a", "kiwi-b"]


def choose_file(page, label, name, content):
    file = {"name": name, "mimeType": "text/csv", "buffer": content}
    page.get_by_label(label, exact=True).locator("input").set_input_files(file)


def test_start_waits_for_a_file_that_is_still_uploading(app, home, page):
    visit(page, app.link(more="--debug --family lightgbm", trials=1, stop=1, output="replaced"))
    mode(page, "Data", "File")
    upload(page, "Training file", "old.csv", WINES)
    write(page, "Columns to predict", "pH")
    held = []
    page.route("**/upload_file/**", lambda route: held.append(route))
    choose_file(page, "Upload the training file", "new.csv", WINES + b"1,0.1,3.1,2\n")
    press(page, "Start search")
    expect(page.get_by_test_id("stFileChipIconSpinner")).to_be_visible()
    page.wait_for_timeout(1200)
    assert page.locator("[data-waiting]").count() == 1 and not (home / "replaced").exists()
    for route in held:
        route.continue_()
    expect(state(page)).to_have_text("finished")
    assert SearchFolder(home / "replaced").read_spec().data["data"].endswith("/new.csv")


def test_the_box_and_the_uploader_show_the_same_file(app, home, page):
    (home / "wines.csv").write_bytes(WINES)
    visit(page, app.link(data="wines.csv"))
    upload(page, "Training file", "first.csv", WINES)
    page.get_by_test_id("stFileChip").get_by_role("button").click()
    expect(box(page, "Training file")).to_have_value("")
    kept = upload(page, "Training file", "second.csv", WINES)
    mode(page, "Data", "Embedded sample")
    mode(page, "Data", "File")
    expect_in_command(page, f"--data {kept}")
    choose_file(page, "Upload the training file", "third.csv", WINES)
    expect_in_command(page, "/third.csv")
    write(page, "Training file", "wines.csv")
    expect(page.get_by_test_id("stFileChip")).to_have_count(0)
    expect_in_command(page, "--data wines.csv")


def test_columns_with_commas_are_picked_whole(app, home, page):
    header = '"Cost, USD","Tax, USD",size,"Price, USD"\n'
    (home / "prices.csv").write_bytes(header.encode() + WINES.partition(b"\n")[2])
    visit(page, app.link(data="prices.csv", more="--debug --family lightgbm"))
    take(page, "Columns to predict", "Price, USD")
    take(page, "Columns to leave out", "Cost, USD")
    take(page, "Columns to leave out", "Tax, USD")
    expect_in_command(page, "--target 'Price, USD' --drop 'Cost, USD,Tax, USD'")
    press(page, "Check")
    expect(page.get_by_role("status")).to_have_text("Everything checks out.")
    expect(page.locator(".ty-outline")).to_contain_text(re.compile("Cost, USD.*Tax, USD"))


def test_the_data_stays_when_the_task_changes(app, home, page):
    (home / "wines.csv").write_bytes(WINES)
    visit(page, app.link())
    mode(page, "Data", "File")
    write(page, "Training file", "wines.csv")
    write(page, "Columns to predict", "pH")
    mode(page, "Task", "Numbers, small grid")
    expect_in_command(page, " a --data wines.csv --target pH")
    mode(page, "Task", "Text")
    expect_in_command(page, "text --data wines.csv")
    mode(page, "Data", "Hub data set")  # Tables have no such choice.
    mode(page, "Task", "Table")
    expect(page.get_by_role("radio", name="Embedded sample")).to_be_checked()


def test_resume_runs_a_space_file_that_was_mended(app, home, page, tmp_path):
    source = "import tuneyard\ndef train(config):\n    return {'loss': config['x'] / 0}\n"
    source += "SPACE = tuneyard.SearchSpace(train, {'x': 1}, metric='loss', debug=True)"
    (file := tmp_path / "broken.py").write_text(source)
    assert run([str(file), "--output", str(home / "mended"), "--mlflow", "off"]) == 1
    file.write_text(source.replace("/ 0", "/ 4"))
    visit(page, app.link("searches", search="mended"))
    press(page, "Resume")
    expect(page.get_by_text("The one trial has loss 0.25")).to_be_visible()


def test_a_report_comes_though_its_page_is_being_redrawn(app, home, page):
    stored(review_of([({"x": 0.5, "width": [1]}, [0.125])], ended=False), home / "größe")
    late, slow = [], []

    def connect(browser_end):
        browser_end.connect_to_server().on_message(
            lambda sent: late.append((browser_end, sent)) if slow else browser_end.send(sent)
        )

    page.route_web_socket(re.compile("stream"), connect)
    visit(page, app.link("searches", search="größe"))
    slow.append(True)  # The browser has not yet heard of the server's next drawing.
    page.get_by_role("tab", name="Log").click()
    page.wait_for_timeout(1000)
    with page.expect_download() as download:
        page.get_by_text("Report", exact=True).click()
        slow.clear()
        for browser_end, sent in late:
            browser_end.send(sent)
    assert download.value.suggested_filename == "größe.html"
    assert "0.1250" in download.value.path().read_text()
    assert page.request.get(f"{app.address}/reports/größe").status == 404


CODES = [(n % 10, n % 7, 5 if n % 10 < 5 else 4010) for n in range(200)]


@pytest.fixture(scope="module")
def headless(home):
    """A search of a file with no header, whose classes are numbers."""
    pd.DataFrame(CODES).to_csv(home / "codes.csv", header=False, index=False)
    flags = "--columns size,day,code --target code --family lightgbm --trials 2 --stop 2 --cv 1"
    flags += " --metric val_loss,parameters"
    files = ["--data", home / "codes.csv", "--output", home / "codes", "--mlflow", "off"]
    assert run(["auto", *flags.split(), "--split", "random", "--debug", *map(str, files)]) == 0
    return "codes"


def test_a_class_that_is_a_number_is_shown_as_the_file_has_it(app, headless, page):
    visit(page, app.link("searches", search=headless))
    page.get_by_role("tab", name="Try the winner").click()
    for size, code in [("0", "5"), ("9", "4010")]:
        box(page, "size").fill(size)
        press(page, "Predict")
        expect(page.locator(".ty-prediction .ty-figure").first).to_have_text(code)


def test_a_tried_file_is_read_as_the_search_read_its_own(app, headless, page):
    visit(page, app.link("searches", search=headless))
    page.get_by_role("tab", name="Try the winner").click()
    label = "Or a file of rows, in any format that a search reads"
    # With the answers, without them, and with a header in another order.
    for rows in [
        b"9,0,5\n0,6,5\n",
        b"9,0\n0,6\n1,1\n",
        b"id,day,size\n1,0,9\n2,6,0\n3,1,1\n4,1,1\n",
    ]:
        choose_file(page, label, "new.csv", rows)
        press(page, "Predict the file")
        count = rows.count(b"\n") - rows.startswith(b"id")
        expect(page.get_by_text(f"Predicted {count} rows.")).to_be_visible()
        cells = page.get_by_test_id("stDataFrame").locator("tbody td:first-child")
        expect(cells).to_have_text(["4010", *["5"] * (count - 1)])
    choose_file(page, label, "new.csv", b"1,2,3,4\n5,6,7,8\n")
    press(page, "Predict the file")
    expect(page.get_by_role("alert")).to_contain_text("“Column names” names 3 columns")
    expect(box(page, "Column names")).to_have_value("size,day,code")


def test_a_trial_of_the_front_is_exported_with_a_word_on_its_score(app, home, headless, page):
    shutil.copytree(home / headless, home / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    first = status(home / "bare")["pareto"][0]
    visit(page, app.link("searches", search="bare"))
    pick(page, "Trial to export", f"Trial {first}, on the front")
    press(page, "Export")
    said = page.locator(".ty-success")
    expect(said).to_contain_text(
        re.compile(f"to bare-trial{first}\\s+Trained again, it reached the same")
    )
    rows = pd.DataFrame({"size": [0, 9], "day": [1, 1]})
    assert list(load(home / f"bare-trial{first}").predict(rows)["prediction"]) == [5, 4010]
    write(page, "Model folder", "bare/best")
    press(page, "Export")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile("“Model folder” .* is part of the")
    )
    visit(page, app.link("searches"))
    expect(page.get_by_text("unfinished")).to_have_count(0)


def advice_by(page, label):
    """The first error after a box."""
    return box(page, label).locator("xpath=following::*[@role='alert'][1]")


def test_a_mistake_gets_advice_for_the_form_by_its_box_before_check(app, home, page):
    (home / "wines.csv").write_bytes(WINES)
    visit(page, app.link(space="a", data="wines.csv", target="pH", lr="loguniform(1e-4,1e-2)"))
    for label, typed, advice in [
        ("Limits", "predict_ms<5", '“Limits” cannot be "predict_ms<5". Write NAME<=X or NAME>=X.'),
        ("Limits", "predict_s<=5", 'There is no metric "predict_s". Did you mean "predict_ms"?'),
        ("Learning rate: to", "high", "Give a number for each end."),
        ("Learning rate: to", "1e-5", "Give the lower end first, then the higher."),
        ("Learning rate: to", "1", re.compile(r"List values, or use “Schedule” random or asha\.$")),
    ]:
        write(page, label, typed)
        expect(advice_by(page, label)).to_have_text(advice)
    page.get_by_text("Validation, test and file format").click()
    upload(page, "Validation file", "other.csv", b"a,b\n1,2\n")
    expect(advice_by(page, "Validation file")).to_contain_text('other.csv has no column "pH"')


def test_a_script_gets_a_row_for_each_placeholder_and_must_name_its_metric(app, home, page):
    (home / "score.sh").write_text('echo "loss=$(($2 * $3))"')
    script = "sh score.sh {--token-limit} {epochs} --mlflow_run {mlflow_run} {trial}"
    visit(page, app.link(space="script", script=script, more="--debug", output="scripted"))
    press(page, "Start search")
    expect(advice_by(page, "token_limit: choices")).to_have_text(
        "Give the values of {token_limit}."
    )
    expect(advice_by(page, "Rank by")).to_contain_text("Name the score to rank by")
    write(page, "token_limit: choices", "3, 5")
    mode(page, "epochs", "Range")
    page.get_by_text("whole", exact=True).click()
    write(page, "epochs: from", 7)
    write(page, "epochs: to", 7)
    write(page, "mlflow_run: choices", "mine")
    write(page, "Rank by", "loss")
    expect_in_command(page, "--mlflow off")
    press(page, "Start search")
    expect(page.get_by_text("wins with loss 21")).to_be_visible()


def test_a_cancelled_start_says_so_and_is_no_error(app, home, page):
    (home / "slow.py").write_text("import time\nopen('importing', 'w')\ntime.sleep(600)")
    visit(page, app.link(space="slow.py"))
    page.get_by_role("button", name="Start search").click()
    wait_until((home / "importing").exists)
    press(page, "Cancel")
    expect(page.get_by_text("Cancelled. No search was started.")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def listening(processes):
    sockets = [one for process in processes for one in process.net_connections()]
    return {tuple(one.laddr) for one in sockets if one.status == psutil.CONN_LISTEN}


def test_a_search_is_stopped_and_resumed_and_outlives_both_servers(page, tmp_path):
    folder = SearchFolder(tmp_path / "walked")
    shutil.copy(ROOT / "tests/support/spaces/drift.py", tmp_path)
    with serving(tmp_path, "--mlflow", "sqlite:///runs.db", start_new_session=True) as app:
        servers = [ui := psutil.Process(app.process.pid), *ui.children()]
        walk = {"space": shutil.copy(WALK, tmp_path), "more": "--pause 0.2", "output": "walked"}
        visit(page, app.link(**walk, trials=2, stop=3))
        press(page, "Start search")
        expect(state(page)).to_have_text("running")
        press(page, "Stop")
        expect(state(page)).to_have_text("interrupted")
        expect(page.get_by_role("button", name="Resume")).to_be_enabled()

        ports = {("127.0.0.1", int(url.rpartition(":")[2])) for url in (app.address, app.mlflow)}
        wait_until(lambda: listening([*servers, *servers[1].children(True)]) == ports)
        servers += servers[1].children(recursive=True)
        tuneyard_run("sync", folder.path)  # An interrupted search does not wait for its mirror.
        wait_until(lambda: mlflow_link(page).startswith(f"{app.mlflow}/#/experiments/1/runs/"))
        press(page, "Extend")
        box(page, "Trials (now 2)").fill("3")
        press(page, "Extend the search")
        expect(state(page)).to_have_text(re.compile("starting|running"))
        os.killpg(app.process.pid, signal.SIGINT)  # Ctrl-C in its terminal.
        assert app.process.wait(60) == 0
    wait_until(lambda: all(socket.socket().connect_ex(port) for port in ports))
    assert status(folder.path)["state"] != "finished"
    wait_until(lambda: status(folder.path)["state"] == "finished" and not folder.is_running())
    assert len(status(folder.path)["trials"]) == 3
