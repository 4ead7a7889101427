"""How much work a batch of a transformer is, without loading it."""

import json
from collections.abc import Mapping
from pathlib import Path

from tuneyard.core.domains import Domain
from tuneyard.data.text.task import PRETRAINED_FOLDER, Sequences, tokens_file
from tuneyard.models import devices
from tuneyard.models.transformer.settings import DEFAULTS

_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")


def too_small(data: Path, params: Mapping[str, Domain]) -> str | None:
    """Judges the space's largest batch. A config of an unknown layout is not judged."""
    config = json.loads((data / PRETRAINED_FOLDER / "config.json").read_bytes())
    width, depth = (
        next((config[name] for name in names if isinstance(config.get(name), int)), None)
        for names in (_WIDTH, _DEPTH)
    )
    if width is None or depth is None:
        return None
    lengths = Sequences.read(tokens_file(data, "train")).lengths
    rows = min(devices.largest(params, "batch_size", DEFAULTS["batch_size"]), len(lengths))
    # Attention has four square matrices and the feed-forward part eight. Embeddings cost nothing.
    return devices.too_small(12 * depth * width**2, rows * float(lengths.mean()), "tokens")
