"""The files of this machine that a search needs when it runs on another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneyard.core.flags import FILE_FLAGS
from tuneyard.core.s3 import Place
from tuneyard.data.text.pretrained import small_files, weight_files
from tuneyard.data.text.staged import TEST, staged_manifest
from tuneyard.spec.search_spec import SearchSpec

ON_THE_HUB = {"model_name_or_path": "model", "preprocessor": "model", "dataset_name": "dataset"}


@dataclass
class Inputs:
    """The local files that a search's data flags name."""

    flags: dict[str, Any]
    """The data flags, with the copies' addresses in place of local paths."""
    files: dict[Place, Path] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)
    """The paths given to flags that a resumed search may not change."""

    def named_in(self, spec: SearchSpec) -> SearchSpec:
        """Marked as typed, the copies override a space file that names the originals."""
        return spec.changed(data=self.flags, typed=[*dict.fromkeys([*spec.typed, *self.folders])])


def local_inputs(data: Mapping[str, Any], target: Place) -> Inputs:
    inputs = Inputs(dict(data))

    def moved(flag: str, value: str, into: Place) -> str:
        path = Path(value)
        # It may be a sample, a hub name, or on S3 or among the copies already.
        if not path.is_absolute() or value.startswith(f"{target}/"):
            return value
        copy = into / (path.resolve() if path.is_dir() else path).name
        for file in _files_in(path, flag) if path.is_dir() else [path]:
            inputs.files[copy / "/".join(file.relative_to(path).parts)] = file
        if flag == "data" and path.is_dir() and staged_manifest(path):
            moved("test", str(path.resolve().parent / TEST), into)  # Its test rows lie beside it.
        if flag in ON_THE_HUB:
            inputs.folders[flag] = value
        return str(copy)

    for flag in (*FILE_FLAGS, *ON_THE_HUB):
        if isinstance(value := data.get(flag), str):
            inputs.flags[flag] = moved(flag, value, target / flag)
        elif value:
            inputs.flags[flag] = {
                name: moved(flag, path, target / f"{flag}-{number}")
                for number, (name, path) in enumerate(value.items())
            }
    return inputs


def _files_in(folder: Path, flag: str) -> list[Path]:
    """Of a model, only what is loaded. Its folder often holds the weights in three formats."""
    if ON_THE_HUB.get(flag) == "model":
        return small_files(folder) + (weight_files(folder) if flag != "preprocessor" else [])
    inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [folder / path for path in inside if not any(p.startswith(".") for p in path.parts)]
