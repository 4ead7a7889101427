"""Loads a pretrained model with a head for the task, and writes and reads its weights."""

import copy
import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig

from tuneyard.core.domains import IMPORT
from tuneyard.core.family import Config
from tuneyard.data.decisions import Decision
from tuneyard.data.text import task as layout
from tuneyard.data.text.pretrained import head_class, quiet_transformers
from tuneyard.data.text.task import ADAPTERS_FILE, TASK_FILE, Task
from tuneyard.errors import InputError, did_you_mean
from tuneyard.models.settings import saved_config
from tuneyard.models.transformer import hardware, lora
from tuneyard.models.transformer.model import TransformerModel

WEIGHTS_FILE = "model.safetensors"
SETTINGS_FILE = "hyperparameters.json"
# A new head has far to go, and at the rate that suits the pretrained layers it takes epochs.
CLASS_HEAD_UNIT = 5.0
POOLER_GAIN = 0.7  # Small enough that the tanh after it is nearly linear.
_PROBLEMS = {"regression": "regression", "multilabel": "multi_label_classification"}


def build(
    model: type | None,
    config: Config,
    folder: Path,
    task: Task,
    device: torch.device,
    reset_pooler: bool = False,
    dtype: torch.dtype | str = torch.float32,
) -> nn.Module:
    """The user's model, or the plain one, on the pretrained files in `folder`.

    It is set up for `device`, but not moved there.
    """
    with quiet_transformers():
        load = partial(_pretrained, folder, task, device, reset_pooler, dtype)
        builder = (model or TransformerModel)(load)
        network = builder.build(config)
    if not hasattr(network, "save_pretrained"):
        raise InputError(
            f"{type(builder).__name__}.build must return a transformers model, such as "
            f"self.pretrained(); got {type(network).__name__}."
        )
    if lora.is_adapted(network) and not hasattr(network, "merge_and_unload"):
        raise InputError("This peft method cannot be merged into an export. Use LoRA or its like.")
    return network


def _pretrained(
    folder: Path,
    task: Task,
    device: torch.device,
    reset_pooler: bool,
    dtype: Any,
    /,
    **changes: Any,
) -> nn.Module:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=task.trust_remote_code)
    for name, value in changes.items():
        if not hasattr(config, name):
            raise InputError(
                f'The config of a {config.model_type} model has no "{name}". '
                f"{did_you_mean(name, config.to_dict())}"
            )
        setattr(config, name, value)
    old_labels = [config.id2label[number] for number in sorted(config.id2label)]
    if not (writes := task.target.writes):
        config.id2label = dict(enumerate(task.labels or [task.label]))
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = _PROBLEMS.get(task.target.task, "single_label_classification")
        config.get_text_config().pad_token_id = task.pad_id
        if hasattr(config, "use_cache"):
            config.use_cache = False
    auto = getattr(transformers, head_class(config, task.target.per_word, writes))
    network, loading = auto.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=task.trust_remote_code,
        # With dropout, torch's fused attention falls back to something slower on a CPU.
        attn_implementation=None if hardware.is_gpu(device) or writes else "eager",
    )
    _check_body_loaded(network, loading, changes)
    for parameter in network.parameters():
        # Loaded tensors are mapped from the file. Some .bin files hold them transposed, and fused
        # AdamW needs a weight to have the layout of its moments.
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    if task.vocabulary > network.get_input_embeddings().weight.shape[0]:
        network.resize_token_embeddings(task.vocabulary, mean_resizing=False)
    if task.labels and old_labels != task.labels and (layer := head(network)):
        # A head of the right size was loaded even if its outputs meant something else.
        nn.init.normal_(layer.weight, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        if reset_pooler:
            _pass_through(getattr(network.base_model, "pooler", None))
    return network


def _pass_through(pooler: nn.Module | None) -> None:
    """BERT's pooler was trained for another task, or not at all, and hides what the body knows."""
    dense = getattr(pooler, "dense", pooler)  # ALBERT's is the bare layer.
    if isinstance(dense, nn.Linear):
        nn.init.eye_(dense.weight).data *= POOLER_GAIN
        nn.init.zeros_(dense.bias)


def _check_body_loaded(network: nn.Module, loading: dict[str, Any], changes: Config) -> None:
    """A new head, pooler or added layer is usual. A body that is mostly new is not fine-tuning."""
    new = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    sizes = {name: weight.numel() for name, weight in network.named_parameters()}
    if sum(size for name, size in sizes.items() if name in new) > 0.9 * sum(sizes.values()):
        cause = f"after changing {', '.join(changes)}" if changes else "with this model's config"
        raise InputError(
            f"Almost none of the pretrained weights fit {cause}, so the model would start from "
            "random ones. Keep the sizes that the weights have, or choose another model."
        )


def head(network: nn.Module) -> nn.Linear | None:
    """The layer that gives the logits."""
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    fitting = [layer for layer in layers if layer.out_features == network.config.num_labels]
    return fitting[-1] if fitting else None


def class_head_units(network: nn.Module) -> dict[Tensor, float]:
    """The unit of each of the head's parameters, by which the optimizer scales its steps."""
    layer = head(network)
    return dict.fromkeys(layer.parameters(), CLASS_HEAD_UNIT) if layer else {}


def fold_decision(network: nn.Module, tensors: dict[str, Tensor], task: Task) -> Task:
    """Puts the calibration and the decision into the head's `tensors`, for `pipeline` to apply.

    Returns the task that gives the same probabilities and predictions from the new logits.
    """
    layer = head(network)
    name = next((name for name, module in network.named_modules() if module is layer), "")
    if (weight := f"{name}.weight") not in tensors:
        return task
    tensors[weight] = tensors[weight] * task.scale
    rest: dict[str, Any] = {"scale": 1, "folded": Decision(**task.model_dump())}
    if (bias := f"{name}.bias") in tensors:
        tensors[bias] = tensors[bias] * task.scale + _shift(task)
        margins = _margins(task)
        rest |= {"offsets": (-margins).tolist(), "boosts": margins.tolist()}
        rest |= {"threshold": task.threshold and 0.5}
    return task.model_copy(update=rest)


@torch.no_grad()
def unfold_decision(network: nn.Module, folder: Path) -> None:
    """Gives a network that has loaded an export the head that was trained."""
    task = Task.read(folder).unfolded()
    if task.folded and (layer := head(network)):
        layer.weight /= task.scale
        if layer.bias is not None:
            layer.bias.sub_(_shift(task).to(layer.bias.device)).div_(task.scale)


def _margins(task: Task) -> np.ndarray:
    """Added to calibrated logits, they make the plain rule decide as the task does."""
    odds = np.log(task.threshold / (1 - task.threshold)) if task.threshold else 0
    is_positive = np.arange(len(task.labels)) == task.positive
    has_threshold = is_positive | (task.target.task == "multilabel")
    return (task.boosts or 0) - odds * has_threshold.astype(float)


def _shift(task: Task) -> Tensor:
    return torch.tensor(_margins(task) + (task.offsets or 0), dtype=torch.float32)


def fit_head_to_numbers(
    network: nn.Module, targets: np.ndarray, folder: Path
) -> dict[Tensor, float]:
    """Makes a head answer in the targets' units, yet learn as if they were standardised.

    An export then needs no step after the model. Returns the unit of each changed parameter.
    """
    layer = head(network)
    if layer is None:
        return {}
    centre = 0.0 if layer.bias is None else float(targets.mean())
    unit = float(np.sqrt(np.mean((targets - centre) ** 2)))
    if not ((folder / TASK_FILE).exists() and Task.read(folder).kind == "number"):
        with torch.no_grad():
            layer.weight *= unit
            if layer.bias is not None:
                layer.bias.mul_(unit).add_(centre)

    def in_full_precision(hidden: Tensor) -> Tensor:
        # bf16 cannot tell 2001 from 2005.
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), weight, bias)

    weight, bias = layer.weight, layer.bias
    layer.forward = in_full_precision
    return dict.fromkeys(layer.parameters(), unit)


@dataclass(frozen=True)
class Weights:
    """Written as a standard transformers folder, with the task and the trial's settings.

    Of a model with adapters, only the weights that train are held, in a file of another name.
    """

    tensors: dict[str, Tensor]
    model_config: Any
    settings: Config
    file: str

    @classmethod
    def of(cls, network: nn.Module, settings: Config, copied: bool) -> "Weights":
        config = copy.deepcopy(network.config)
        config.architectures = [type(lora.unwrapped(network)).__name__]
        adapters = lora.is_adapted(network)
        own = _own_tensors(network, adapters)
        tensors = {name: x.detach().to("cpu", copy=copied).contiguous() for name, x in own.items()}
        return cls(tensors, config, settings, ADAPTERS_FILE if adapters else WEIGHTS_FILE)

    def write(self, folder: Path, prepared: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copytree(prepared / layout.TOKENIZER_FOLDER, folder, dirs_exist_ok=True)
        for source in [prepared / TASK_FILE, *(prepared / layout.PRETRAINED_FOLDER).glob("*.py")]:
            shutil.copyfile(source, folder / source.name)
        self.model_config.save_pretrained(folder)
        (folder / SETTINGS_FILE).write_text(json.dumps(self.settings, default=_plain))
        save_file(self.tensors, folder / self.file, metadata={"format": "pt"})
        # safetensors makes its file private to the owner, whatever the umask.
        shutil.copymode(folder / SETTINGS_FILE, folder / self.file)


def load_weights(network: nn.Module, folder: Path) -> None:
    adapters = (folder / ADAPTERS_FILE).exists()
    try:
        saved = load_file(file := folder / (ADAPTERS_FILE if adapters else WEIGHTS_FILE))
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {file}: {error}.") from error
    wanted = _own_tensors(network, adapters)
    if lora.is_adapted(network) and wanted.keys().isdisjoint(saved):  # A merged model, to restore.
        names = {lora.plain_name(name): name for name in wanted}
        saved = {names.get(name, name): tensor for name, tensor in saved.items()}
        wanted = {name: tensor for name, tensor in wanted.items() if name in saved}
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
    return saved_config(json.loads((folder / SETTINGS_FILE).read_text()))


def _plain(value: Any) -> Any:
    if hasattr(value, "__qualname__"):  # A class or function given as a choice.
        return {IMPORT: f"{value.__module__}:{value.__qualname__}"}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _own_tensors(network: nn.Module, without_frozen: bool) -> dict[str, Tensor]:
    """The state with tied tensors once, under their first name, as transformers saves it."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if not (frozen and without_frozen):
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
