"""What a job installs: this machine's versions of all but the framework in its image."""

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.wheel import project
from tuneyard.usercode import imported_modules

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
