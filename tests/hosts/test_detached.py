"""Searches that a laptop hands to a team's cluster."""

import json
import shutil
from contextlib import suppress

import psutil
import pytest
from hosts.network import wait_until
from hosts.team import BUCKET, CPUS, DASHBOARD, MLFLOW, copy_user_files, tuneyard

DETACHED = ["--detach", "--address", DASHBOARD, "--mlflow", MLFLOW]
WALK_TRIALS, WALK_EPOCHS = 12, 9
WALK = ["held.py", "--trials", WALK_TRIALS, "--stop", WALK_EPOCHS]
# A built-in space has no gate, so its trials must last until the walk runs and a host is cut off.
TREE_TRIALS, TREE_EPOCHS = 400, 6
TREES = ["auto", "--data", "train.csv", "--target", "rent", "--family", "lightgbm", "--cv", 1]
TREES += ["--schedule", "random", "--sampler", "random", "--patience", 0, "--ensemble", 1]
TREES += ["--trials", TREE_TRIALS, "--stop", TREE_EPOCHS, "--time_budget", 3600]
TREES += ["--num_leaves", 8]  # Larger trees would reach the limit on leaves, and end early.


def submit(team, folder, *arguments):
    done = tuneyard(team.laptop, *arguments, *DETACHED, "--output", folder)
    assert done.stdout == f"{folder}\n"


def count(team, folder, state):
    """How many trials of a search that is still under way are in `state`."""
    found = team.ask("status", folder)
    assert found["state"] not in ("finished", "failed"), f"{folder} ended early: {found['error']}"
    return sum(trial["state"] == state for trial in found["trials"])


def wait_for_jobs(team, folder):
    """The last states of the search's Ray jobs."""

    def ended():
        states = team.ask("job_states", folder)
        assert states, f"No job has {folder} in its metadata."
        return states if {"PENDING", "RUNNING"}.isdisjoint(states) else None

    return wait_until(ended, f"the job of {folder} has ended", 1200)


def drivers(team, folder):
    """The children of the search's supervisor. Ray gives a job its metadata in the environment."""
    supervisors = team.head.processes("tuneyard.service.supervisor")
    found = []
    for process in supervisors:
        with suppress(psutil.NoSuchProcess):
            if f'"{folder}"' in process.environ().get("RAY_JOB_CONFIG_JSON_ENV_VAR", ""):
                # The shell that Ray starts the supervisor with has the same words.
                found += [child for child in process.children() if child not in supervisors]
    return found


def assert_whole(team, folder, trials, epochs):
    """Every planned trial ended once and has each epoch once, in the folder and in MLflow."""
    found = team.ask("status", folder)
    assert found["state"] == "finished", found["error"]
    ended = [(trial["trial"], trial["state"], len(trial["history"])) for trial in found["trials"]]
    assert ended == [(number, "finished", epochs) for number in range(trials)]
    team.ask("assert_mirrored", folder)
    return found


def test_two_searches_share_the_cluster_and_outlive_the_laptop_a_host_and_a_driver(
    team, shop_files
):
    laptop, walk, trees = team.laptop, f"{BUCKET}/team/walk", f"{BUCKET}/team/trees"
    copy_user_files(laptop)
    shutil.copy(shop_files["data"], laptop.work)
    team.hold_trials_from(2)

    # The trees go first, since held trials would never give their CPUs up.
    submit(team, trees, *TREES)
    wait_until(lambda: count(team, trees, "running"), "the trees run")
    submit(team, walk, *WALK)
    laptop.cut_cable()
    shutil.rmtree(laptop.work)
    laptop.work.mkdir()

    def have_equal_shares():
        half = CPUS * len(team.cluster) / 2
        return all(abs(count(team, folder, "running") - half) <= 1 for folder in (walk, trees))

    before = count(team, trees, "finished")
    wait_until(lambda: count(team, walk, "finished") == 2, "the walk has made progress")
    wait_until(lambda: count(team, trees, "finished") > before, "the trees have made progress")
    wait_until(have_equal_shares, "each search has about half of the cluster")

    lost, *_ = wait_until(lambda: [*filter(team.arrivals, team.workers)], "a worker holds a trial")
    lost.cut_cable()
    assert count(team, trees, "finished") < TREE_TRIALS
    wait_until(lambda: not team.is_alive(lost), f"{lost.name} is declared dead")
    before = len(team.arrivals(lost))
    lost.restore_cable()
    team.restart_ray(lost)
    wait_until(lambda: len(team.arrivals(lost)) > before, f"{lost.name} has trials again")

    (driver,) = drivers(team, walk)
    driver.kill()
    wait_until(lambda: set(drivers(team, walk)) - {driver}, "the walk has a new driver")
    team.open_gates()

    assert [wait_for_jobs(team, folder) for folder in (walk, trees)] == [["SUCCEEDED"]] * 2
    assert_whole(team, trees, TREE_TRIALS, TREE_EPOCHS)
    broken = assert_whole(team, walk, WALK_TRIALS, WALK_EPOCHS)

    laptop.restore_cable()
    listed = json.loads(tuneyard(laptop, "list", f"{BUCKET}/team", "--json").stdout)
    assert sorted((one["folder"], one["state"], one["trials"]) for one in listed) == [
        (trees, "finished", TREE_TRIALS),
        (walk, "finished", WALK_TRIALS),
    ]
    assert all(one["owner"] and one["score"] is not None for one in listed)

    copy_user_files(laptop)
    tuneyard(laptop, *WALK, "--debug", "--mlflow", "off", "--output", "unbroken")
    unbroken = json.loads(tuneyard(laptop, "status", "unbroken", "--json").stdout)
    assert (broken["trials"], broken["best"]) == (unbroken["trials"], unbroken["best"])


def test_script_is_steered_stopped_and_resumed_from_the_laptop(team):
    laptop, folder = team.laptop, f"{BUCKET}/scripts/descend"
    copy_user_files(laptop)
    (laptop.work / "numbers.txt").write_text("1\n2\n6\n")
    team.hold_trials_from(1)

    def held():
        return {trial for host in team.cluster for trial in team.arrivals(host)}

    command = "python descend.py numbers.txt {lr} {trial} {checkpoint}"
    flags = ["--lr", "uniform(0.1,0.5)", "--metric", "val_loss", "--schedule", "random"]
    submit(team, folder, "script", command, *flags, "--trials", 2)
    wait_until(lambda: count(team, folder, "finished") and held() == {1}, "trial 1 is held")

    tuneyard(laptop, "steer", folder, "--trials", 4)
    wait_until(lambda: held() == {1, 2, 3}, "the added trials are held")

    tuneyard(laptop, "stop", folder)
    wait_for_jobs(team, folder)
    stopped = json.loads(tuneyard(laptop, "status", folder, "--json").stdout)
    assert stopped["state"] == "interrupted"
    assert [trial["state"] for trial in stopped["trials"]] == ["finished", *["pending"] * 3]
    for host in team.cluster:
        wait_until(lambda host=host: not host.processes("descend.py"), "the scripts have ended")

    team.open_gates()
    assert tuneyard(laptop, "--resume", folder, "--detach").stdout == f"{folder}\n"
    tuneyard(laptop, "logs", folder, "--follow")
    tuneyard(laptop, "status", folder, "--watch")
    found = assert_whole(team, folder, trials=4, epochs=6)
    assert wait_for_jobs(team, folder)[1:] == ["SUCCEEDED"]
    for trial in found["trials"]:
        expected = [3 * (1 - trial["config"]["lr"]) ** epoch for epoch in range(1, 7)]
        assert [row["val_loss"] for row in trial["history"]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("output", "flags", "env", "reason"),
    [
        (f"{BUCKET}/refused/first", [], {"RAY_AUTH_TOKEN": "0" * 64}, "token"),
        (f"{BUCKET}/refused/second", ["--cpu", 64], {}, "64"),
        ("mine", [], {}, "--output"),
    ],
    ids=["wrong token", "too many CPUs", "output on the laptop"],
)
def test_refused_search_leaves_no_folder(team, output, flags, env, reason):
    copy_user_files(team.laptop)
    done = tuneyard(team.laptop, *WALK, *DETACHED, *flags, "--output", output, env=env, expect=2)
    assert reason in done.stderr and not done.stdout
    # On deleting a folder, pyarrow leaves an empty object that stands for the one around it.
    assert set(team.ask("objects", f"{BUCKET}/refused")) <= {"refused/"}
    for host in [team.laptop, *team.cluster]:
        assert not (host.work / "mine").exists()
