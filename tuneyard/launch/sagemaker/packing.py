"""What a job needs from this machine: a wheel of Tuneyard, its libraries, the data and the code."""

import base64
import csv
import hashlib
import io
import json
import sys
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tuneyard.core.s3 import S3Path, side_by_side, upload_file
from tuneyard.core.usercode import imported_modules
from tuneyard.data.text.pretrained import small_files, weight_files
from tuneyard.data.text.staged import TEST, staged_manifest
from tuneyard.errors import InputError
from tuneyard.spec.request import PATH_FLAGS

# Packs the Tuneyard that is running as a wheel.
#
# A build tool would need the project's own files, which an installed Tuneyard lacks, and perhaps
# the network.


_PACKAGE = Path(__file__).parents[2]
_WHEEL = "Wheel-Version: 1.0\nGenerator: tuneyard\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def project() -> tuple[str, list[str]]:
    """The version, and the requirements without extras. A clone's own word comes first."""
    file = _PACKAGE.parent / "pyproject.toml"
    found = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    if found.get("name") == "tuneyard":
        return found["version"], found["dependencies"]
    required = metadata.requires("tuneyard") or []
    return metadata.version("tuneyard"), [line for line in required if "extra ==" not in line]


def build_wheel(folder: Path) -> Path:
    version, requirements = project()
    about = f"tuneyard-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", "Name: tuneyard", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in _package_files(_PACKAGE)
    }
    files[f"{about}/METADATA"] = "".join(f"{line}\n" for line in lines).encode()
    files[f"{about}/WHEEL"] = _WHEEL.encode()
    record = io.StringIO()
    rows = [(name, _digest(content), str(len(content))) for name, content in files.items()]
    csv.writer(record).writerows([*rows, (f"{about}/RECORD", "", "")])
    files[f"{about}/RECORD"] = record.getvalue().encode()

    wheel = folder / f"tuneyard-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _package_files(folder: Path) -> Iterator[Path]:
    """Follows a clone's links. A file that a user has left in its data/ or models/ stays here."""
    is_package = (folder / "__init__.py").is_file()
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__")):
            continue
        if path.is_dir():
            yield from _package_files(path)
        elif (
            (is_package and path.suffix in (".py", ".typed"))
            or path.suffix in (".html", ".css", ".js")
            or (folder == _PACKAGE / "data" / "samples" and path.suffix in (".gz", ".md"))
        ):
            yield path


def _digest(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.decode().rstrip('=')}"


_FRAMEWORK_OF = {
    "jax": "jax",
    "tensorflow": "tensorflow",
    "torch": "torch",
    "transformers": "torch",
}
_OPTIONAL_FOR_TEXT = ("sentencepiece", "tiktoken", "modelscope-hub")


@dataclass(frozen=True)
class Libraries:
    framework: str
    """The one that the image should hold."""
    requirements: list[str]
    for_user: list[str]
    """Those of the requirements that only the user's own code needs."""


def needed_libraries(
    kind: str, space_file: Path | None, own_image: bool, backend: str | None = None, gpus: float = 0
) -> Libraries:
    imported = imported_modules(space_file) - sys.stdlib_module_names
    framework_of = _FRAMEWORK_OF | {"keras": backend or "tensorflow"}
    used = {framework_of[name] for name in imported & framework_of.keys()}
    trains = {backend or "torch"} if kind != "plain" else set()
    # JAX runs in torch's image, whose CUDA it shares.
    framework = "tensorflow" if (trains or used) == {"tensorflow"} else "torch"
    # torch brings CUDA libraries that would overwrite TensorFlow's, and each is a large download.
    unused = {"jax", "tensorflow", "torch"} - used - trains
    unused |= {"keras"} if {"jax", "tensorflow"} <= unused else set()
    ours: dict[str, Requirement] = {
        canonicalize_name(one.name): one for one in map(Requirement, project()[1])
    }
    if backend == "jax" and gpus:
        ours["jax"].extras.add("cuda13")
    # A pin would replace the image's own build of the framework, which matches its CUDA.
    lines = [
        str(one) if name == framework else _pinned(one) or str(one)
        for name, one in ours.items()
        if name not in unused
    ]
    if kind == "transformer":
        lines += filter(None, (_pinned(Requirement(name)) for name in _OPTIONAL_FOR_TEXT))
    providers = metadata.packages_distributions() if imported else {}
    others = {canonicalize_name(one) for module in imported for one in providers.get(module, [])}
    for_user = []
    for name in sorted(others - {"tuneyard", *ours}):
        if _is_from_an_index(name):
            for_user.append(_pinned(Requirement(name)) or name)
        elif not own_image:
            raise InputError(
                f"The space imports {name}, which was not installed from a package index, so the "
                "job cannot install it. Put its code beside the space file, or give an --image "
                "that holds it."
            )
    return Libraries(framework, lines + for_user, for_user)


def _pinned(requirement: Requirement) -> str | None:
    try:
        version = metadata.version(requirement.name).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}=={version}"


def _is_from_an_index(name: str) -> bool:
    """Otherwise the index's package of that name, if it has one, is somebody else's."""
    found = metadata.distribution(name)
    by_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return by_conda or found.read_text("direct_url.json") is None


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
