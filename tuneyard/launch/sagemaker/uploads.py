"""Sends what a job needs from this machine to the search folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuneyard.data.text.pretrained import small_files, weight_files
from tuneyard.data.text.staged import TEST, staged_manifest
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.wheel import build_wheel
from tuneyard.plan.request import PATH_FLAGS
from tuneyard.s3 import S3Path, upload_file
from tuneyard.s3.transfer import side_by_side

_ON_THE_HUB = {"model_name_or_path": "model", "preprocessor": "model", "dataset_name": "dataset"}


@dataclass
class Inputs:
    """The local files that a search's data flags name."""

    flags: dict[str, Any]
    """The data flags, with the copies' addresses in place of local paths."""
    files: dict[S3Path, Path] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)
    """The paths given to flags that a resumed search may not change."""


def local_inputs(data: Mapping[str, Any], target: S3Path) -> Inputs:
    inputs = Inputs(dict(data))

    def moved(flag: str, value: str, into: S3Path) -> str:
        path = Path(value)
        if not path.is_absolute():  # A sample, a hub name, or on S3 already.
            return value
        copy = into / (path.resolve() if path.is_dir() else path).name
        for file in _files_in(path, flag) if path.is_dir() else [path]:
            inputs.files[copy / "/".join(file.relative_to(path).parts)] = file
        if flag == "data" and path.is_dir() and staged_manifest(path):
            moved("test", str(path.resolve().parent / TEST), into)  # Its test rows lie beside it.
        if flag in _ON_THE_HUB:
            inputs.folders[flag] = value
        return str(copy)

    for flag in (*PATH_FLAGS, *_ON_THE_HUB):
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
    if _ON_THE_HUB.get(flag) == "model":
        return small_files(folder) + (weight_files(folder) if flag != "preprocessor" else [])
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]


def check_public(data: Mapping[str, Any]) -> None:
    """The job downloads a hub's model or data set itself, and has no token."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import RepositoryNotFoundError

    for flag, kind in _ON_THE_HUB.items():
        name = data.get(flag)
        elsewhere = kind == "dataset" and data.get("hub") == "modelscope"
        if not name or "://" in name or Path(name).is_absolute() or elsewhere or not get_token():
            continue
        try:
            closed = bool(HfApi().repo_info(name, repo_type=kind, token=False, timeout=10).gated)
        except RepositoryNotFoundError:
            closed = True
        except Exception:  # The hub is out of reach from here, which says nothing of the job.
            continue
        if closed:
            raise InputError(
                f"{name} is private or gated, and the job gets no Hub token. Download it with "
                f"`hf download {name} --repo-type {kind} --local-dir DIR`, and give --{flag} DIR."
            )


def channel_files(
    channel: S3Path, search: str, job_name: str, requirements: list[str], scratch: Path
) -> dict[S3Path, Path]:
    """What `bootstrap` finds beside itself."""
    listed, about = scratch / "requirements.txt", scratch / "job.json"
    listed.write_text("".join(f"{line}\n" for line in requirements))
    about.write_text(json.dumps({"search": search, "name": job_name}))
    files = [Path(__file__).with_name("bootstrap.py"), build_wheel(scratch), listed, about]
    return {channel / file.name: file for file in files}


def send(files: Mapping[S3Path, Path]) -> None:
    side_by_side(lambda target: upload_file(files[target], target), files)
