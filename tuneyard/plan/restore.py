"""What `--restore` takes from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError
from tuneyard.hooks import MANIFEST
from tuneyard.manifest import read_manifest
from tuneyard.params import Choice, Domain, show
from tuneyard.s3 import local_copy, place
from tuneyard.spec import Code, SearchSpec


@dataclass(frozen=True)
class Start:
    weights: Path
    manifest: dict[str, Any]

    def files(self) -> dict[Path, Path]:
        found = (path for path in self.weights.rglob("*") if path.is_file())
        return {path.relative_to(self.weights): path for path in found}

    def warnings(self, spec: SearchSpec) -> list[str]:
        same_rows = spec.fingerprint and self.manifest["fingerprint"] == spec.fingerprint
        if not same_rows or self.manifest["seed"] == spec.seed or "val" in spec.data:
            return []
        return [
            "The restored weights were trained on another split of this data, so scores will be "
            f"too good. --seed {self.manifest['seed']} gives their split."
        ]


def find_start(given: str, code: Code) -> Start:
    """A search or a checkpoint stands for its best weights; `CHECKPOINT/last` for the last."""
    path = place(given)
    if not path.is_dir():
        raise InputError(f"--restore {given} is not a folder. Name a checkpoint or a search.")
    weights = path / "best" if (path / "best").is_dir() else path
    described = [folder / MANIFEST for folder in (weights, weights.parent)]
    file = next((file for file in described if file.is_file()), None)
    if file is None:
        # A plain Trainable can also start from a checkpoint that Ray Tune itself wrote.
        if code.kind == "plain" and not (path / "spec.json").exists() and any(path.iterdir()):
            return Start(local_copy(path), {})
        raise InputError(
            f"--restore {given} holds no weights. Name a search's best/ or a folder in its "
            "checkpoints/."
        )
    manifest = read_manifest(file, "Restore from another checkpoint.")
    kind = manifest["kind"]
    if kind != code.kind:
        raise InputError(f"--restore {given} holds a {kind} model; this space trains {code.kind}.")
    return Start(local_copy(weights), manifest)


def shape_settings(
    start: Start, trainable: Any, flagged: Mapping[str, Domain]
) -> dict[str, Domain]:
    """The settings that the weights were made for. Those of a user's model may be among them."""
    settings, config = trainable._settings, start.manifest["config"]
    fixed: dict[str, Domain] = {}
    for name in settings.SHAPE:
        value = config.get(name, settings.DEFAULTS[name])
        fixed[name] = Choice(values=[value])
        if flagged.get(name, fixed[name]) != fixed[name]:
            raise InputError(
                f"--{name} {flagged[name]} conflicts with --restore, whose weights have "
                f"{name} {show(value)}. Leave out --{name}."
            )
    for name in config.keys() - settings.DEFAULTS.keys() - flagged.keys():
        fixed[name] = Choice(values=[config[name]])
    return fixed
