"""`steer`, `stop` and `list`, on searches that are simulated or run in this process."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from support.running import ROOT, WALK, status
from support.simulation import begun, make_folder, simulate

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.manifest import FORMAT
from tuneyard.core.s3 import place
from tuneyard.decisions.records import Steered
from tuneyard.errors import TuneyardError
from tuneyard.report.page import report_page
from tuneyard.report.review import Review
from tuneyard.service.steering import send
from tuneyard.store import removal
from tuneyard.store.folder import SearchFolder
from tuneyard.store.journal import JournalReader

pytestmark = pytest.mark.usefixtures("no_flushing")


@pytest.fixture
def finished(tmp_path):
    simulate(folder := make_folder(tmp_path / "s", trials=3, owner="sales"))
    return folder


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["steer"], 2, "Say what to change"),
        (["steer", "--xx", "1"], 2, "Did you mean --x?"),
        (["steer", "--x", "uniform(2,1)"], 2, "empty range"),
        (["steer", "--x", "high"], 2, "takes numbers"),
        (["steer", "--trials", "0"], 2, "greater than 0"),
        (["steer", "--seed", "1"], 2, "not --seed"),
        (["steer", "--add", '{"x": 0.'], 2, "as JSON"),
        (["steer", "--add", "[1]"], 2, "as JSON"),
        (["steer", "--add", '{"x": NaN}'], 2, "finite"),
        (["steer", "--add", '{"x": "high"}'], 2, "takes numbers"),
        (["steer", "--width", "hf_" + "a" * 34], 2, "credential"),
        (["steer", "--trials", "2"], 0, "Nothing has changed"),
        (["stop"], 0, "the search has ended"),
        (["stop", "--trial", "1"], 0, "trial 1 has ended"),
        (["stop", "--trial", "3"], 2, 'no trial "3"'),
    ],
)
def test_request_that_can_do_nothing_is_answered_and_writes_nothing(
    finished, capsys, words, code, said
):
    before = removal.sizes(finished)
    assert run([words[0], "s", *words[1:]]) == code
    assert said in "".join(capsys.readouterr())
    assert removal.sizes(finished) == before


def test_request_that_a_search_ends_without_reading_is_answered_by_its_sender(finished):
    seconds, locked = finished.read_state().seconds, threading.Event()

    def end_once_it_is_sent():
        with finished.lock():
            locked.set()
            while not [*finished.path.glob(".tuneyard.requests/*.json")]:
                locked.wait()

    threading.Thread(target=end_once_it_is_sent, daemon=True).start()
    locked.wait()
    assert "--resume s" in send(finished, Steered(trials=5))
    state = finished.read_state()
    assert (status("s")["state"], state.spec.trials, state.seconds) == ("finished", 5, seconds)
    assert not removal.foreign(finished)


def test_request_that_gets_no_answer_in_time_stays_and_is_heeded_later(finished):
    with finished.lock(), pytest.raises(TuneyardError, match="has not answered yet"):
        send(finished, Steered(trials=5), patience=0)
    simulate(finished)
    assert len(status("s")["trials"]) == 5


@pytest.mark.slow
def test_resume_heeds_a_steering_over_its_space_file_and_a_later_flag_over_the_steering():
    tuneyard.search(WALK, debug=True, output="s", trials=3, stop=1)
    assert run(["steer", "s", "--lr", "uniform(0.4,0.5)", "--trials", "4"]) == 0
    assert run(["steer", "s", "--add", '{"lr": 0.9}']) == 0
    SearchFolder.find("s").requests.send(Steered(stop="search"))  # Too late for the last run.
    tuneyard.search(WALK, resume="s", debug=True, trials=6)
    tuneyard.search(resume="s", debug=True)
    added, *drawn = (trial["config"]["lr"] for trial in status("s")["trials"][3:])
    assert added == 0.9 and len(drawn) == 2 and all(0.4 <= lr <= 0.5 for lr in drawn)
    page = report_page(Review.read(SearchFolder.find("s")))
    assert "set trials: 4; set lr: 0.4 to 0.5" in page and "marks each time that it was" in page


@pytest.mark.slow
def test_script_gets_steered_values_as_they_were_typed():
    command = "sh -c 'echo got $0 $1; echo loss=1' {version} {lr}"
    flags = {"version": "[3.1,3.10]", "lr": "[0.1]", "metric": "loss", "mlflow": "off"}
    tuneyard.search("script", command=command, **flags, debug=True, output="s")
    assert run(["steer", "s", "--version", "[3.2,3.20]", "--lr", "[1e-5]"]) == 0
    tuneyard.search(resume="s", debug=True)
    got = [Path(f"s/logs/t{number}.log").read_text().split()[1:3] for number in (2, 3)]
    assert got == [["3.2", "1e-5"], ["3.20", "1e-5"]]


def test_steering_raises_an_earlier_format_so_that_its_release_says_to_upgrade():
    shutil.copytree(ROOT / "tests/releases/format2/table", "s")
    before = status("s")
    assert run(["steer", "s", "--time_budget", "999"]) == 0
    assert json.loads(Path("s/spec.json").read_text())["format"] == FORMAT
    assert status("s") | {"steering": []} == before


@pytest.mark.parametrize("where", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_list_has_each_search_under_a_place_and_reads_only_a_killed_ones_journal(
    where, request, tmp_path, capsys, monkeypatch
):
    team = place(request.getfixturevalue("bucket") if where == "s3" else tmp_path) / "team"
    simulate(done := make_folder(team / "sales" / "done", trials=2, stop=1, owner="sales"))
    killed = make_folder(team / "killed", owner="stock")
    with begun(killed):
        summary = killed.summary.read_bytes()
    killed.summary.write_bytes(summary)
    (make_folder(team / "damaged").path / "spec.json").write_bytes(b"{")
    score, read, stock = status(done.path)["best"]["metrics"]["val_loss"], [], JournalReader.read
    monkeypatch.setattr(JournalReader, "read", lambda one: read.append(one._folder) or stock(one))

    assert run(["list", str(team), "--json"]) == 0
    listed = {place(one["folder"]).name: one for one in json.loads(capsys.readouterr().out)}
    facts = {
        n: [one[k] for k in ("owner", "state", "trials", "score")] for n, one in listed.items()
    }
    assert facts == {
        "done": ["sales", "finished", 2, score],
        "killed": ["stock", "interrupted", 0, None],
        "damaged": ["", "unreadable", 0, None],
    }
    assert read == [killed.path / "journal"]
    assert run(["list", str(team)]) == 0 and "2 / 2" in capsys.readouterr().out
    assert run(["list", str(team / "absent")]) == 2
