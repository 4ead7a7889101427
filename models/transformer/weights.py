"""A weights folder: a standard transformers folder, with the task and the trial's settings."""

import copy
import json
import pkgutil
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tuneyard.core.family import Config
from tuneyard.data.text.task import PRETRAINED_FOLDER, TASK_FILE, TOKENIZER_FOLDER
from tuneyard.errors import InputError

WEIGHTS_FILE = "model.safetensors"
SETTINGS_FILE = "hyperparameters.json"


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Tensor]
    model_config: Any
    settings: Config

    @classmethod
    def of(cls, network: nn.Module, settings: Config, copied: bool) -> "Weights":
        config = copy.deepcopy(network.config)
        config.architectures = [type(network).__name__]
        tensors = {
            name: tensor.detach().to("cpu", copy=copied).contiguous()
            for name, tensor in _own_tensors(network).items()
        }
        return cls(tensors, config, settings)

    def write(self, folder: Path, prepared: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copytree(prepared / TOKENIZER_FOLDER, folder, dirs_exist_ok=True)
        for source in [prepared / TASK_FILE, *(prepared / PRETRAINED_FOLDER).glob("*.py")]:
            shutil.copyfile(source, folder / source.name)
        self.model_config.save_pretrained(folder)
        (folder / SETTINGS_FILE).write_text(json.dumps(self.settings, default=_plain))
        save_file(self.tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        # safetensors makes its file private to the owner, whatever the umask.
        shutil.copymode(folder / SETTINGS_FILE, folder / WEIGHTS_FILE)


def load_weights(network: nn.Module, folder: Path) -> None:
    try:
        saved = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {folder / WEIGHTS_FILE}: {error}.") from error
    wanted = _own_tensors(network)
    for name in sorted(saved.keys() | wanted.keys()):
        there, here = (
            tuple(tensors[name].shape) if name in tensors else "absent"
            for tensors in (saved, wanted)
        )
        if there != here:
            raise InputError(
                f"The weights in {folder} are for another model: {name} is {there} there and "
                f"{here} here. Use the model class and the settings that they were trained with."
            )
    network.load_state_dict(saved, strict=False)


def read_settings(folder: Path) -> Config:
    def revive(fields: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(fields["$import"]) if fields.keys() == {"$import"} else fields

    return json.loads((folder / SETTINGS_FILE).read_text(), object_hook=revive)


def _plain(value: Any) -> Any:
    if hasattr(value, "__qualname__"):  # A class or function given as a choice.
        return {"$import": f"{value.__module__}:{value.__qualname__}"}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _own_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The state with tied tensors once, under their first name, as transformers saves it."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
