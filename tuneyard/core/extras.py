"""The libraries that Tuneyard asks for, and the command that installs an extra which is missing."""

import json
import shlex
import sys
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tuneyard.core.package import PACKAGE
from tuneyard.core.process import program
from tuneyard.errors import InputError


def requirements(extra: str = "") -> dict[str, Requirement]:
    """Those that an extra adds, or those of a plain install, by name.

    A clone's pyproject.toml may be newer than what is installed. A logged model's copy has none.
    """
    if project := _clone():
        lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    else:
        marked = (line.partition("; ") for one in _installed() for line in one.requires or [])
        lines = [line for line, _, marker in marked if marker == (extra and f'extra == "{extra}"')]
    return {canonicalize_name(one.name): one for one in map(Requirement, lines)}


def pinned(requirement: Requirement) -> str:
    """At the version that is installed here, if one is."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    version = _version(requirement.name)
    return f"{requirement.name}{extras}=={version}" if version else str(requirement)


def lacking(extra: str | None, only: Collection[str] | None = None) -> str | None:
    """Words that follow "needs", if a package of `extra`, or of `only` these, is absent or old."""
    for name, wanted in requirements(extra).items() if extra else ():
        module, version = name.replace("-", "_"), _version(name)
        if only is not None and name not in only:
            continue
        if not (sys.modules.get(module) or find_spec(module)):
            return f"the {extra} extra. Install it with: {_command(extra)}"
        if version and not wanted.specifier.contains(version, prereleases=True):
            return f"{wanted}, not {version}. Install it with: {_command(extra)}"
    return None


def require(
    extra: str | None, who: str, flag: str | None = None, only: Collection[str] | None = None
) -> None:
    """Refuses in one line, which begins with `who`, if the extra is `lacking`."""
    if lack := lacking(extra, only):
        raise InputError(f"{who} needs {lack}", flag)


@contextmanager
def naming_extras(who: str) -> Iterator[None]:
    """Around a user's code: its failure to import an extra's framework is refused by `require`."""
    try:
        yield
    except ModuleNotFoundError as error:
        for extra in ("text", "tensorflow"):
            require(extra, who, only=[str(error.name)])
        raise


def _command(extra: str | None) -> str:
    """It names the folder or the wheel that Tuneyard came from, since no index has it."""
    pip = [program("pip"), "install"]
    if not find_spec("pip"):
        pip = ["uv", "pip", "install", "--python", sys.executable]
    if _clone():
        return shlex.join([*pip, "-e", f"{PACKAGE.parent}[{extra}]"])
    for one in _installed():
        url = json.loads(one.read_text("direct_url.json") or "{}").get("url", "")
        if url.startswith("file://") and (source := Path(unquote(url[7:]))).exists():
            return shlex.join([*pip, f"{source}[{extra}]"])
    return shlex.join([*pip, *map(str, requirements(str(extra)).values())])


def _clone() -> dict[str, Any] | None:
    """The table `project` of pyproject.toml, if Tuneyard runs from its clone."""
    file = PACKAGE.parent / "pyproject.toml"
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    return project if project.get("name") == "tuneyard" else None


def _installed() -> list[metadata.Distribution]:
    return [*metadata.distributions(name="tuneyard", path=[str(PACKAGE.parent)])]


def _version(name: str) -> str | None:
    """Without a build's tag, such as +cpu."""
    return next((one.version.partition("+")[0] for one in metadata.distributions(name=name)), None)
