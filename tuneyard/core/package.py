"""Copies the Tuneyard that is running, for other machines and for logged models."""

import shutil
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def copy_package(target: Path, samples: bool = True) -> Path:
    """Follows a clone's links, but leaves out files that a user keeps in its data/ or models/."""

    def is_ours(path: Path) -> bool:
        inside = path.relative_to(PACKAGE)
        if inside.is_relative_to("report/assets"):
            return True
        if inside.parent == Path("data/samples") and path.suffix in (".gz", ".md"):
            return samples
        if path.is_dir():
            return (path / "__init__.py").is_file()
        return path.suffix in (".py", ".typed", ".css", ".js")

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if not is_ours(Path(folder, name))]

    return shutil.copytree(PACKAGE, target, ignore=left_out, dirs_exist_ok=True)
