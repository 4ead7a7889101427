"""Several searches on one cluster."""

import os
import time
from pathlib import Path

import pytest
from support.gated import gated_search
from support.running import status

from tuneyard.cli.main import run
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

WAIT = 60 if os.environ.get("TUNEYARD_KILLS") == "long" else 0
BUDGET = 5


def states(name):
    found = status(name) if Path(name, "spec.json").exists() else {"state": "", "trials": []}
    return found["state"], [trial["state"] for trial in found["trials"]].count("running")


def test_second_search_waits_for_free_then_gets_half_and_the_first_gets_it_all_back(
    two_nodes, tmp_path
):
    flags = ["--gpu", 1, "--address", two_nodes.address, "--pause", 0.05, "--stop", 100_000]

    def search(name, *more):
        log = tmp_path / f"{name}.log"
        return gated_search(log, *flags, "--output", name, *more, env=two_nodes.env)

    with search("first") as first:
        first.wait_until(lambda: len(first.at_gate()) == 4)
        with search("second", "--time_budget", BUDGET) as second:
            (tmp_path / "second.gate").unlink()
            second.wait_until(lambda: states("second") == ("waiting", 0))
            waited_from = SearchFolder.find("second").read_state().last_at
            second.wait_until(lambda: time.time() > waited_from + BUDGET + WAIT)
            assert "No trial is training" in second.said() and not second.places()
            (tmp_path / "first.gate").unlink()
            second.wait_until(lambda: states("first") == states("second") == ("running", 2))
            assert second.process.wait(120) == 0, second.said()
        first.wait_until(lambda: states("first") == ("running", 4))
        assert run(["stop", "first"]) == 0 and first.process.wait(60) == 130

    records = SearchFolder.find("second").journal_reader().read()
    given_room = next(one.at for one in records if one.type == "waiting" and not one.search)
    ends = [one.at for one in records if getattr(one, "ending", None) == "time_budget"]
    assert min(ends) - given_room > BUDGET - 1
    print(f"Waited {given_room - waited_from:.1f} s, then trained {min(ends) - given_room:.1f} s")
    steps = [(seen["trial"], seen["epoch"]) for seen in first.places()]
    assert len(steps) == len(set(steps))  # Giving way cost no epoch.
