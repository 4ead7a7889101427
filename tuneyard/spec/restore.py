"""`--restore`: the weights that every trial of a new search starts from."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tuneyard.core.domains import Choice, Domain, show
from tuneyard.core.family import Config, ModelFamily
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.s3 import local_copy, place
from tuneyard.errors import InputError
from tuneyard.spec.formats import unmarked
from tuneyard.spec.search_spec import Code, SearchSpec


def find_start(given: str, code: Code) -> tuple[Path, dict[str, Any]]:
    """The weights and their manifest: a search's or a checkpoint's best, or `CHECKPOINT/last`."""
    path = place(given)
    if not path.is_dir():
        raise InputError(f"--restore {given} is not a folder. Name a checkpoint or a search.")
    weights = next((path / part for part in ("best", "last") if (path / part).is_dir()), path)
    described = [folder / MANIFEST for folder in (weights, weights.parent)]
    file = next((file for file in described if file.is_file()), None)
    if file is None:
        # A plain Trainable can also start from a checkpoint that Ray Tune itself wrote.
        if not code.family and not (path / "spec.json").exists() and any(path.iterdir()):
            return local_copy(path), {}
        raise InputError(
            f"--restore {given} holds no weights. Name a search's best/ or a folder in its "
            "checkpoints/."
        )
    manifest = read_manifest(file, "Restore from another checkpoint.")
    kind = manifest["kind"]
    if kind != code.kind:
        raise InputError(f"--restore {given} holds a {kind} model; this space trains {code.kind}.")
    return local_copy(weights), manifest


def flattered_scores(manifest: Mapping[str, Any], spec: SearchSpec) -> list[str]:
    """A warning if the weights may have been trained on rows that this search scores them on."""
    same_rows = spec.fingerprint and unmarked(manifest["fingerprint"]) == spec.fingerprint
    if same_rows and (theirs := manifest.get("held_out", {})) != spec.held_out:
        ours = spec.held_out
        flags = ", ".join(f"--{n}" for n in theirs | ours if theirs.get(n) != ours.get(n))
        return [
            f"The two searches differ in {flags}. The restored weights "
            f"{'were' if theirs.get('refit') else 'may have been'} trained on this one's "
            "validation or test rows, which would flatter its scores."
        ]
    if spec.fingerprint and not (same_rows or "val" in spec.data):
        return [
            "The restored weights were trained on other data or another split. Any of its rows "
            "that now validate or test flatter the scores; --val and --test can name new ones."
        ]
    if not same_rows or manifest["seed"] == spec.seed or "val" in spec.data:
        return []
    return [
        "The restored weights were trained on another split of this data, so scores will be "
        f"too good. --seed {manifest['seed']} gives their split."
    ]


def shape_settings(
    config: Config, family: ModelFamily, flagged: Mapping[str, Domain], owned: Collection[str]
) -> dict[str, Domain]:
    """The settings that the weights were made for. Those of a user's model may be among them."""
    fixed: dict[str, Domain] = {}
    for name in family.shape:
        value = config.get(name, family.defaults[name])
        fixed[name] = Choice(values=[value])
        if flagged.get(name, fixed[name]) != fixed[name]:
            raise InputError(
                f"--{name} {flagged[name]} conflicts with --restore, whose weights have "
                f"{name} {show(value)}. Leave out --{name}."
            )
    built_in = {*family.defaults, *family.listable} - set(owned)
    for name in config.keys() - built_in - flagged.keys():
        fixed[name] = Choice(values=[config[name]])
    return fixed
