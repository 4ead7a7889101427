"""What the spec and the stored space of an earlier format need, to be read as today's."""

import pickle
import pkgutil
from collections.abc import Mapping
from typing import Any

from tuneyard.core.registry import family_named
from tuneyard.spec.policy import Policy, Retention

_MOVED_CLASSES = {
    "tuneyard.spec.space:TunerSpace": "tuneyard.spec.space:StoredSpace",
    "tuneyard.spec.search_spec:TunerSettings": "tuneyard.spec.policy:Policy",
    "tuneyard.launch.tuner_results:Callbacks": "tuneyard.launch.tuner.observer:RayObserver",
    "tuneyard.launch.tuner:_Define": "tuneyard.launch.tuner.searchers:Define",
}
"""Where the classes are now that a pickle of format 2 names."""


class SpaceUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        moved = _MOVED_CLASSES.get(f"{module}:{name}")
        return pkgutil.resolve_name(moved) if moved else super().find_class(module, name)


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `spec.json`, with the settings under which its search goes on as it began."""
    fields = {"eval_every": 0, **stored}
    if "tuner" in fields:
        fields["policy"] = _policy(fields.pop("tuner"), fields["metric"], fields["mode"])
    # Formats 1 and 2 stored no warnings. They split at random by default, and scored plainly.
    if "warnings" not in fields and fields.get("fingerprint"):
        fields["data"] = {"split": "random", "plain_scores": True} | fields["data"]
    if fields["code"].get("kind") == "auto":
        fields["data"] = {"plain_inputs": True} | fields["data"]
    fields["fingerprint"] = unmarked(fields.get("fingerprint"))
    family = family_named(fields["code"].get("kind", "")) if fields["format"] == 1 else None
    if family:
        fields["data"] = fields["data"] | family.format1_flags
    if family and family.backends:
        fields.setdefault("backend", family.backends[0])  # Format 1 had no other.
    return fields


def unmarked(fingerprint: str | None) -> str | None:
    """Formats 2 and 3 ended some fingerprints in a mark, such as "-2"."""
    return fingerprint and fingerprint.partition("-")[0]


def _policy(tuner: Mapping[str, Any] | None, metric: str, mode: str) -> Policy:
    """Format 2 had the field `tuner` in the place of a policy."""
    if tuner is None:
        return Policy(reads_prose=False)
    return Policy(
        points=tuner["points"],
        repeats_configs=True,
        stop_at=tuner["stop_at"],
        nan_ends=False,
        max_failures=tuner["max_failures"],
        gives_up="any" if tuner["fail_fast"] else "never",
        retention=Retention(count=1, metric=metric, mode=mode),
        whole_results=True,
    )
