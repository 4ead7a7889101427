"""What a job installs: this machine's versions of all but the framework in its image."""

import ast
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.wheel import project
from tuneyard.usercode import source_files

_FRAMEWORK_OF = {
    "keras": "tensorflow",
    "tensorflow": "tensorflow",
    "torch": "torch",
    "transformers": "torch",
}
_FRAMEWORK_OF_KIND = {"keras": "tensorflow", "transformer": "torch"}
_OPTIONAL_FOR_TEXT = ("sentencepiece", "tiktoken", "modelscope-hub")


@dataclass(frozen=True)
class Libraries:
    framework: str
    """The one that the image should hold."""
    requirements: list[str]
    for_user: list[str]
    """Those of the requirements that only the user's own code needs."""


def needed_libraries(kind: str, space_file: Path | None, own_image: bool) -> Libraries:
    imported = _imports(space_file) if space_file else set()
    used = {_FRAMEWORK_OF[name] for name in imported & _FRAMEWORK_OF.keys()}
    framework = _FRAMEWORK_OF_KIND.get(kind, "tensorflow" if used == {"tensorflow"} else "torch")
    # torch brings CUDA libraries that would overwrite TensorFlow's, and either is a large download.
    unused = {"tensorflow", "torch"} - used - {_FRAMEWORK_OF_KIND.get(kind)}
    unused |= {"keras"} if "tensorflow" in unused else set()
    ours: dict[str, Requirement] = {
        canonicalize_name(one.name): one for one in map(Requirement, project()[1])
    }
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


def _imports(space_file: Path) -> set[str]:
    """The top-level modules that the user's files import, other than each other."""
    sources, names = source_files(space_file), set()
    for source in sources:
        with suppress(SyntaxError):  # In a file that is imported late, or never.
            for node in ast.walk(ast.parse(source.read_bytes())):
                if isinstance(node, ast.Import):
                    names |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module)
    own = {Path(source.relative_to(space_file.parent).parts[0]).stem for source in sources}
    return {name.partition(".")[0] for name in names} - own - sys.stdlib_module_names
