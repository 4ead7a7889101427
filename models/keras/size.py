"""How much work a batch of the built-in MLP is, without building it."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from tuneyard.core.domains import Choice, Domain
from tuneyard.data.table.encoder import TableData
from tuneyard.models import devices
from tuneyard.models.keras.settings import DEFAULTS


def too_small(data: Path, params: Mapping[str, Domain]) -> str | None:
    """Judges the largest point of the space. A space without `layers` builds a model of its own."""
    layers = params.get("layers")
    if not isinstance(layers, Choice):
        return None
    table = TableData(data)
    n_inputs = table.encoder.n_numbers + len(table.encoder.cardinalities)
    weights = max(
        sum((a + 1) * b for a, b in pairwise([n_inputs, *widths, table.encoder.n_outputs]))
        for widths in layers.values
    )
    rows = min(devices.largest(params, "batch_size", DEFAULTS["batch_size"]), len(table.train))
    return devices.too_small(weights, rows, "rows")
