import pytest
from support.simulation import make_spec

from tuneyard.engine.resources import Node, allot
from tuneyard.errors import InputError


def test_absent_gpus_are_announced_and_the_search_makes_do():
    given = allot(make_spec(gpu=2), [Node(cpus=8, gpus=1)], local=True)
    assert (given.gpus, given.concurrency) == (1, 1)
    assert "has 1 GPU" in given.notices[0]


@pytest.mark.parametrize(
    ("flags", "gpus", "concurrency"),
    [({}, 1, 4), ({"gpu": 2}, 2, 2), ({"gpu": 0.25}, 0.25, 8), ({"gpu": 0, "cpu": 3}, 0, 2)],
)
def test_as_many_trials_run_as_fit(flags, gpus, concurrency):
    given = allot(make_spec(**flags), [Node(cpus=8, gpus=4)], local=True)
    assert (given.gpus, given.concurrency, given.notices) == (gpus, concurrency, [])


@pytest.mark.parametrize(
    ("flags", "local"),
    [({"gpu": 2, "strict_resources": True}, True), ({"gpu": 2}, False), ({"cpu": 9}, True)],
)
def test_trial_that_fits_nowhere_is_refused(flags, local):
    with pytest.raises(InputError, match="Lower --"):
        allot(make_spec(**flags), [Node(cpus=8, gpus=1)], local)
