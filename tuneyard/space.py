"""What to search."""

from collections.abc import Mapping
from typing import Any


class SearchSpace:
    """A Trainable or a model, its hyperparameters, and a default for any search flag.

    Args:
        trainable: A `ray.tune.Trainable` class. Not needed with `model`.
        params: Hyperparameters by name: `ray.tune` domains or constants.
        model: A subclass of `KerasModel` or `TransformerModel`.
        default_point: The settings to try first.
        sample: Flags that hold only while no data is named.
        **flags: Defaults for search flags, such as `metric`, `schedule` or `stop`.
    """

    def __init__(
        self,
        trainable: type | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        model: type | None = None,
        default_point: Mapping[str, Any] | None = None,
        sample: Mapping[str, Any] | None = None,
        **flags: Any,
    ) -> None:
        self.trainable = trainable
        self.params = dict(params or {})
        self.model = model
        self.default_point = dict(default_point or {})
        self.sample = dict(sample or {})
        self.flags = flags
