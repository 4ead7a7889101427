"""A worker's process beside its driver's."""

import subprocess
import sys

import pytest

from tuneyard.engine.ray_worker import process_name

WORKER = """
import sys, threading
from tuneyard.engine.ray_worker import exit_with
exit_with(sys.argv[1] + " elsewhere")
exit_with(sys.argv[1])
print(sum("watch" in thread.name for thread in threading.enumerate()), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_worker_ends_with_its_driver_and_watches_no_namesake_on_another_machine():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(["cat"], **pipes) as driver,
        subprocess.Popen(
            [sys.executable, "-c", WORKER, process_name(driver.pid)], **pipes
        ) as worker,
    ):
        assert worker.stdout.readline() == "1\n"
        driver.communicate()
        assert worker.wait(60) == 1
