"""The class that users subclass to change the pretrained model that a search tunes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tuneyard.core.family import Config

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TransformerModel:
    """Builds a trial's model. Override `build`, and pass the class as `SearchSpace(model=...)`."""

    def __init__(self, load: Callable[..., PreTrainedModel]) -> None:
        self._load = load

    def build(self, config: Config) -> PreTrainedModel:
        """A new model for these hyperparameters. Its output's `logits` are trained and scored."""
        return self.pretrained()

    def pretrained(self, **changes: Any) -> PreTrainedModel:
        """The pretrained model with a head for the task, after these changes to its config."""
        return self._load(**changes)
