"""The layout of a table's export: a model, or a blend of models that each have a folder."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

MEMBERS = "members.json"
"""In an export that is a blend: the weight of each folder beside it, which may be a blend too."""

DERIVED_FOLDER, DERIVED_LIST = "derived", "derived.json"
"""At the top of an export, the fitted derivations; beside a model, the names of those it takes."""


def member_folders(folder: Path, weights: Mapping[str, float]) -> list[Path]:
    """Makes a folder for each model of a blend. A model that is alone takes `folder` itself."""
    homes = [folder / name for name in weights] if len(weights) > 1 else [folder]
    for home in homes:
        home.mkdir(parents=True, exist_ok=True)
    if len(weights) > 1:
        (folder / MEMBERS).write_text(json.dumps(weights, indent=2) + "\n")
    return homes


def members(folder: Path, weight: float = 1) -> Iterator[tuple[Path, float]]:
    """The folder and the weight of each single model in an export."""
    if not (folder / MEMBERS).is_file():
        yield folder, weight
        return
    for name, share in json.loads((folder / MEMBERS).read_bytes()).items():
        yield from members(folder / name, weight * share)
