import pytest

from tuneyard.errors import InputError
from tuneyard.models.transformer.family import SETTINGS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", 0),
        ("lr", "fast"),
        ("batch_size", 1.5),
        ("batch_size", True),
        ("warmup", 500),
        ("lora", True),
    ],
)
def test_a_bad_value_is_refused_with_the_rule(name, value):
    with pytest.raises(InputError, match=f"{name} must be .*; got"):
        SETTINGS.check(name, value)


def test_a_config_is_completed_and_keeps_the_users_own_names():
    assert SETTINGS.complete({"batch_size": 8.0, "layers": 2}) == SETTINGS.defaults | {
        "batch_size": 8,
        "layers": 2,
    }
