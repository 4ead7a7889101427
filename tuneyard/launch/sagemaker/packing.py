"""What a job needs from this machine: Tuneyard itself, a list of its libraries, and the data."""

import json
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tuneyard.core.extras import lacking, pinned, requirements
from tuneyard.core.family import ModelFamily
from tuneyard.core.package import copy_package
from tuneyard.core.registry import families
from tuneyard.core.usercode import imported_modules
from tuneyard.errors import InputError
from tuneyard.service.inputs import ON_THE_HUB


def channel_files(lines: list[str], about: Mapping[str, Any], scratch: Path) -> list[Path]:
    """`bootstrap.py`, and the files that it and `host.py` expect beside it."""
    listed, job = scratch / "requirements.txt", scratch / "job.json"
    listed.write_text("".join(f"{line}\n" for line in lines))
    job.write_text(json.dumps(about))
    return [Path(__file__).with_name("bootstrap.py"), zip_package(scratch), listed, job]


def zip_package(folder: Path) -> Path:
    """Packs the Tuneyard that is running, be it installed or a clone."""
    code = copy_package(folder / "package" / "tuneyard")
    with zipfile.ZipFile(file := folder / "tuneyard.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in filter(Path.is_file, sorted(code.rglob("*"))):
            archive.writestr(path.relative_to(code.parent).as_posix(), path.read_bytes())
    return file


@dataclass(frozen=True)
class Libraries:
    framework: str
    """The one that the image should hold: `torch` or `tensorflow`."""
    requirements: list[str]
    for_user: list[str]
    """Those of the requirements that only the user's own code needs."""


def needed_libraries(
    family: ModelFamily | None,
    space_file: Path | None,
    own_image: bool,
    backend: str | None = None,
    gpus: float = 0,
) -> Libraries:
    imported = imported_modules(space_file) - sys.stdlib_module_names
    trains = family.libraries(backend) if family else ()
    stacks = [one.libraries(name) for one in families() for name in one.backends or [None]]
    optional = {name for stack in stacks for name in stack}
    used = {*trains, *imported & optional}
    for framework, *on_top in (stack[:2] for stack in stacks if stack):
        # A space that imports keras, say, needs one of the frameworks that keras runs on.
        options = {stack[0] for stack in stacks if set(on_top) & set(stack)}
        if used & set(on_top) and not used & options:
            used.add(framework)
    frameworks = set(trains[:1]) or used & {stack[0] for stack in stacks if stack}
    # JAX runs in torch's image, whose CUDA it shares.
    in_image = "tensorflow" if frameworks == {"tensorflow"} else "torch"

    ours = {name: Requirement(name) for name in sorted(used)} | requirements()
    ours |= requirements("tensorflow") | (requirements("text") if "transformers" in used else {})
    if backend == "jax" and gpus:
        ours["jax"].extras.add("cuda13")
    # Each framework is a large download, and torch's CUDA libraries would overwrite TensorFlow's.
    # The image's own is not pinned, or pip would replace the build that matches the image's CUDA.
    needed = {name: one for name, one in ours.items() if name not in optional - used}
    lines = [str(one) if name == in_image else pinned(one) for name, one in needed.items()]
    reads_hubs = family and "hub" in family.data_flags.model_fields
    if reads_hubs and not lacking("modelscope"):
        lines += map(pinned, requirements("modelscope").values())

    providers = metadata.packages_distributions() if imported else {}
    others = {canonicalize_name(one) for module in imported for one in providers.get(module, [])}
    for_user = []
    for name in sorted(others - {"tuneyard", *ours}):
        if _is_from_an_index(name):
            for_user.append(pinned(Requirement(name)))
        elif not own_image:
            raise InputError(
                f"The space imports {name}, which was not installed from a package index, so the "
                "job cannot install it. Put its code beside the space file, or give an --image "
                "that holds it."
            )
    return Libraries(in_image, lines + for_user, for_user)


def _is_from_an_index(name: str) -> bool:
    """If it was installed from a folder or a URL, PyPI's package of that name is another one."""
    found = metadata.distribution(name)
    by_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return by_conda or found.read_text("direct_url.json") is None


def check_public(data: Mapping[str, Any]) -> None:
    """The job downloads a hub's model or data set itself, and has no token."""
    named = [(flag, data[flag]) for flag in ON_THE_HUB if data.get(flag)]
    for name in data.get("choices", {}).get("model_name_or_path", ()):
        if Path(name).is_dir():
            raise InputError(f"Listed models are not uploaded. Copy {name} to S3, and list that.")
        named.append(("model_name_or_path", name))
    for flag, name in named:
        from huggingface_hub import HfApi, get_token
        from huggingface_hub.errors import RepositoryNotFoundError

        kind = ON_THE_HUB[flag]
        elsewhere = kind == "dataset" and data.get("hub") == "modelscope"
        if "://" in name or Path(name).is_absolute() or elsewhere or not get_token():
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
