"""Packs the Tuneyard that is running as a wheel.

A build tool would need the project's own files, which an installed Tuneyard lacks, and perhaps the
network.
"""

import base64
import csv
import hashlib
import io
import tomllib
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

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
