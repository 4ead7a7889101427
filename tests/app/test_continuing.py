"""What Extend offers is what a resumed search accepts."""

import json
import shutil
from dataclasses import replace

import pytest
from support.journals import review_of
from support.running import ROOT
from support.simulation import make_folder, simulate

from tuneyard.app import searches
from tuneyard.app.processes import Launch
from tuneyard.app.searches import Pulse, Search
from tuneyard.core.domains import Choice, Range
from tuneyard.core.s3 import place
from tuneyard.decisions.records import Shortlist, Started
from tuneyard.report.review import Review
from tuneyard.report.steps import NextSteps
from tuneyard.spec.search_spec import NO_LIMIT, PbtSettings
from tuneyard.store.folder import SearchFolder


def review(tmp_path, **changes):
    folder = shutil.copytree(ROOT / "tests/releases/format1/table", tmp_path / "search")
    spec = json.loads((folder / "spec.json").read_text()) | changes
    (folder / "spec.json").write_text(json.dumps(spec))
    return Review.read(SearchFolder(folder))


def steps(review):
    return NextSteps(review.state, review.folder)


def test_a_sampled_search_is_offered_twice_its_trials_and_the_time_for_them(tmp_path):
    params = {"lr": {"kind": "range", "low": 0.001, "high": 0.1}}
    sampled = steps(review(tmp_path, sampler="random", trials=2, time_budget=0.5, params=params))
    limits = searches.limits(sampled)
    assert (limits["trials"], limits["stop"]) == ((2, 4), (3, 3))
    assert limits["time_budget"][1] >= 2 * sampled.state.seconds


def test_a_transformer_is_offered_no_more_epochs(tmp_path):
    text = review(tmp_path, code={"trainable": "any:Class", "kind": "transformer"})
    assert "stop" not in searches.limits(steps(text))


@pytest.mark.parametrize("domain", [Range(low=1, high=3, integer=True), Choice(values=[0.1, 0.2])])
def test_a_used_up_space_is_offered_epochs_but_no_trials(tmp_path, no_flushing, domain):
    folder = make_folder(tmp_path / "s", params={"x": domain}, trials=3, stop=1)
    simulate(folder)
    assert searches.limits(steps(Review.read(folder))) == {"stop": (1, 2)}


def test_a_jobs_search_is_extended_in_a_job_but_its_confirmation_is_stopped_and_resumed_here(
    tmp_path,
):
    address, searched = "s3://runs/mine", review(tmp_path)
    started = Started(shortlist=Shortlist(top=1, seeds=2, trials=[0]))
    confirming = replace(searched, records=[*searched.records, started])

    def search(word, seen, alive=False):
        launch = Launch(folder=address, arguments=[word], started_in=".", at=0, pid=0, offset=0)
        return Search(SearchFolder(place(address)), Pulse(address, alive=alive), launch, seen, None)

    in_a_job = ["sagemaker", "--resume", address]
    assert searches.resume(search("sagemaker", searched)) == in_a_job
    assert searches.resume(search("sagemaker", confirming)) == in_a_job[1:]
    assert searches.extend(search("sagemaker", confirming)) == in_a_job
    assert not search("confirm", searched, alive=True).in_a_job
    assert search("sagemaker", confirming, alive=True).in_a_job


def test_limits_that_are_absent_or_of_no_use_are_not_offered():
    ran = [({"x": 0.5, "width": [1]}, [1], "done")]
    assert searches.limits(steps(review_of(ran, stop=NO_LIMIT, trials=1))) == {"trials": (1, 2)}
    assert searches.limits(steps(review_of(ran, stop=NO_LIMIT, trials=NO_LIMIT))) == {}
    pbt = PbtSettings(mutations={})
    assert searches.limits(steps(review_of(ran, schedule="pbt", pbt=pbt))) == {"stop": (9, 18)}
