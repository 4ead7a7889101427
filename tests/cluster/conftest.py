import pytest
from support.gated import PLACED
from support.running import numbers

import tuneyard


@pytest.fixture(scope="session")
def unbroken(ray_cluster, tmp_path_factory):
    """The numbers of spaces/placed.py, run on one machine with nothing in its way."""
    folder = tmp_path_factory.mktemp("unbroken")
    tuneyard.search(PLACED, log=str(folder / "log"), concurrency=1, output=folder / "s")
    return numbers(folder / "s")
