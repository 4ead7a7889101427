"""What `status` prints, and that the report agrees with it."""

import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from support.journals import review_of, stored
from support.simulation import make_folder, simulate, simulate_confirm

from tuneyard.cli.main import run
from tuneyard.core.domains import Choice, Range
from tuneyard.decisions.records import Ended
from tuneyard.report.advice import advise
from tuneyard.report.commands import new_search
from tuneyard.report.page import report_page
from tuneyard.report.review import Review
from tuneyard.spec.search_spec import Code

pytestmark = pytest.mark.usefixtures("no_flushing")

X = {"x": Range(low=0.2, high=0.8)}
TEXT = Code(trainable="m:T", kind="transformer")


@pytest.fixture
def status(capsys, tmp_path):
    def printed(review):
        if not review.folder.exists():
            review = replace(review, folder=stored(review, tmp_path / "stored"))
        assert run(["status", str(review.folder.path)]) == 0
        return capsys.readouterr().out

    return printed


def searched(path, domain, **fields):
    folder = make_folder(path / "s", params={"x": domain}, schedule="random", stop=1, **fields)
    simulate(folder)
    return Review.read(folder)


@pytest.mark.parametrize("trials", [4, 9], ids=["exactly", "with trials to spare"])
@pytest.mark.parametrize(
    "domain",
    [
        Range(low=0.25, high=1, step=0.25),
        Range(low=2, high=5, integer=True),
        Range(low=4, high=16, step=4, integer=True),
        Choice(values=[1, 2, 4, 8]),
    ],
    ids=str,
)
def test_a_used_up_space_says_so_and_is_not_advised_more_trials(tmp_path, status, domain, trials):
    review = searched(tmp_path, domain, trials=trials)
    said = status(review)
    assert "The space is used up after 4 trials" in said and "--resume" not in said
    assert "The space is used up after 4 trials" in report_page(review)


@pytest.mark.parametrize("domain", [Range(low=2, high=6, integer=True), X["x"]], ids=str)
def test_a_space_with_settings_left_is_advised_more_trials(tmp_path, status, domain):
    review = searched(tmp_path, domain, trials=4)
    said = status(review)
    assert "--resume s --trials 8" in said and "used up" not in said + report_page(review)


def test_an_extension_that_has_not_begun_is_not_taken_for_a_used_up_space(status):
    assert "used up" not in status(review_of([({"x": 0.3}, [1])], params=X))


@pytest.mark.parametrize(("ending", "advised"), [("stop", False), ("time_budget", True)])
def test_a_used_up_space_is_advised_more_time_only_for_a_trial_that_was_cut(
    status, ending, advised
):
    trials = [({"x": 1}, [1, 2]), ({"x": 2}, [3], ending)]
    review = review_of(trials, params={"x": Range(low=1, high=2, integer=True)}, time_budget=5)
    commands = [advice.command or "" for advice in advise(review)]
    assert any("--time_budget 10" in line for line in commands) == advised
    assert ("--resume stored --time_budget 10\n" in status(review)) == advised


def test_a_budget_that_was_mostly_kept_back_for_the_export_is_raised_too(status):
    trials = [({"x": 0.3}, [3] * 9), ({"x": 0.4}, [2], "time_budget")]
    rows = {"train_rows": 1, "test_rows": 1000}
    review = review_of(trials, params=X, time_budget=30, refit=True, rows=rows)
    assert 2 * review.state.seconds < 30 and not review.state.has_time
    for said in (status(review), report_page(review)):
        assert "--time_budget 60" in said


@pytest.mark.parametrize("trials", [1, 2])
def test_a_winner_is_sent_to_confirm_only_if_it_has_a_rival(tmp_path, status, trials):
    review = searched(tmp_path, X["x"], trials=trials)
    assert ("was it luck?" in status(review)) == (trials > 1)
    assert ("Confirm the winner" in report_page(review)) == (trials > 1)


def test_a_tie_that_no_seed_changes_is_not_advised_more_seeds(tmp_path, status):
    folder = searched(tmp_path, X["x"], trials=3).folder
    simulate_confirm(folder, lambda task, epoch: 1.0, seeds=2)
    review = Review.read(folder)
    (tie,) = [advice for advice in advise(review) if "tied" in advice.title]
    assert tie.command is None and "--seeds" not in status(review)


def test_a_failed_search_goes_on_with_its_space_file_while_that_is_there(tmp_path, status):
    (file := tmp_path / "s.py").write_text("SPACE = ...")
    review = review_of([], ended=False, code=Code(trainable="s:T", file=str(file)))
    review.records.append(Ended(error="It broke."))
    review = replace(review, folder=stored(review, tmp_path / "stored"))
    assert f"{file} --resume" in status(review) and str(file) in advise(review)[0].command
    file.unlink()
    assert "tuneyard --resume" in status(review) and str(file) not in advise(review)[0].command


def test_a_failed_search_of_stored_code_is_given_the_python_that_runs_mended_code():
    review = review_of([], ended=False, code=Code(trainable="m:T", folder="/scripts"))
    review.records.append(Ended(error="It broke."))
    assert f"Tuner.restore('{review.folder.path}', trainable)" in advise(review)[0].text


@pytest.mark.parametrize(
    ("name", "val", "test", "sentence", "remedy"),
    [
        ("linear", 0.2, 0.5, "validation rows, the linear baseline beats", "--model_name_or_path"),
        ("linear", 0.5, 0.1, "test rows, the linear baseline beats", "more validation rows"),
        ("linear", 0.2, 0.1, "test rows, the linear baseline beats", "--model_name_or_path"),
        ("trivial", 0.3, 0.4, "validation rows, the trivial baseline matches", "learned nothing"),
    ],
)
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_baseline_that_is_not_beaten_is_named_with_what_to_try(
    status, mode, sign, name, val, test, sentence, remedy
):
    scores = {"val": {"val_loss": sign * val}, "test": {"loss": sign * test}}
    exported = {"test": {"loss": sign * 0.4}, "baselines": {name: scores}}
    trials = [({"x": 0.3}, [sign * 0.3])]
    review = review_of(trials, exported=exported, params=X, code=TEXT, mode=mode)
    for said in (status(review), report_page(review)):
        assert f"On the {sentence} the winner" in said and remedy in said


def test_a_winner_ahead_of_its_baselines_gets_no_warning(status):
    scores = {"val": {"val_loss": 0.5}, "test": {"loss": 0.6}}
    exported = {"test": {"loss": 0.4}, "baselines": {"linear": scores}}
    said = status(review_of([({"x": 0.3}, [0.3])], exported=exported, params=X))
    assert "0.6000" in said and "baseline" not in said


def test_pinned_revisions_are_shown_but_are_in_no_command(status):
    revisions = {"model_name_or_path": "a1" * 20, "dataset_name": "b2" * 20}
    data = {"model_name_or_path": "me/bert", "dataset_name": "me/news", "revisions": revisions}
    code = TEXT.model_copy(update={"file": "/nowhere/s.py"})
    review = review_of([({"x": 0.3}, [0.3])], params=X, code=code, data=data)
    for said in (status(review), report_page(review)):
        assert f"me/bert is pinned at revision {'a1' * 20}" in said
        assert f"me/news is pinned at revision {'b2' * 20}" in said
    words = shlex.split(new_search(review, "again"))
    assert "me/news" in words and "--revisions" not in words


def test_status_imports_no_heavy_library(tmp_path):
    searched(tmp_path, X["x"], trials=2)
    script = (
        "import sys; from tuneyard.cli.main import run; assert run(['status', 's']) == 0;"
        "print({'jinja2', 'numpy', 'optuna', 'pandas', 'ray'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("\nset()\n"), done.stderr
