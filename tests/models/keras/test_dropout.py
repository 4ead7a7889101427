import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("xla", [False, True])
def test_masks_drop_at_the_rate_and_follow_no_pattern(request, keras, xla):
    from tuneyard.models.keras.network import VariableDropout

    keras.utils.set_random_seed(0)
    layers = [VariableDropout(0.3), VariableDropout(0.3)]
    ones = keras.ops.ones((256, 128))

    def step():
        return [layer(ones, training=True) for layer in layers]

    run = request.getfixturevalue("tf").function(step, jit_compile=True) if xla else step
    outputs = np.array([run() for _ in range(20)])
    dropped = outputs == 0

    assert outputs.max() == pytest.approx(1 / 0.7)
    assert dropped.mean() == pytest.approx(0.3, abs=0.003)
    assert np.ptp(dropped.mean(axis=(0, 1, 2))) < 0.04
    for axis in range(4):  # The next step, layer, row and unit.
        along = np.moveaxis(dropped, axis, 0)
        assert abs(np.corrcoef(along[1:].ravel(), along[:-1].ravel())[0, 1]) < 0.006
