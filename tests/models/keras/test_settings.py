import pytest

from tuneyard.errors import InputError
from tuneyard.models.keras.settings import SETTINGS


@pytest.mark.parametrize(
    ("name", "value", "normal"),
    [
        ("layers", (32, 16.0), [32, 16]),
        ("layers", [], []),
        ("lr", 1, 1.0),
        ("batch_size", 64.0, 64),
        ("optimizer", "rmsPROP", "RMSprop"),
        ("scaling", "Quantile", "quantile"),
    ],
)
def test_values_take_their_normal_form(name, value, normal):
    assert repr(SETTINGS.check(name, value)) == repr(normal)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers", 64, "list of positive widths"),
        ("layers", [64, 0], r"got \[64, 0\]"),
        ("lr", 0, "above 0"),
        ("lr", float("nan"), "got nan"),
        ("batch_size", True, "whole number"),
        ("batch_size", 1.5, "whole number"),
        ("dropout", 1, "below 1"),
        ("weight_decay", -0.1, "0 or more"),
        ("optimizer", "adamm", 'Did you mean "Adam'),
        ("optimizer", dict, "Keras optimizer"),
        ("scaling", "quantiles", 'Did you mean "quantile"'),
        ("droput", 0.1, 'Did you mean "dropout"'),
    ],
)
def test_bad_values_are_refused_with_the_rule(name, value, message):
    with pytest.raises(InputError, match=message):
        SETTINGS.check(name, value)


def test_a_config_gains_defaults_and_keeps_its_own_names():
    assert SETTINGS.complete({"lr": 0.5, "width": 3}) == SETTINGS.defaults | {"lr": 0.5, "width": 3}
