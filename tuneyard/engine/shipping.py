"""Carries the driver's files to nodes that lack them, through Ray's object store."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from tuneyard.engine.nodes import live_nodes, pinned_to, run_on
from tuneyard.scratch import lasting_scratch, scratch_path

_BLOCK = 16 * 2**20

Manifest = dict[str, list[Any]]
"""Ray's references to each file's blocks, by its relative path."""


class Depot:
    """Lets a worker find the references by a name. They cannot travel as JSON."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def manifest(self) -> Manifest:
        return self._manifest


@contextmanager
def shipped(files: Mapping[str, Path]) -> Iterator[str]:
    """Gives the name to `unpack` by. A node that joins later can still fetch the files."""
    name = f"shipment-{uuid.uuid4().hex[:12]}"
    manifest = {relative: _put(path) for relative, path in files.items()}
    beside_driver = pinned_to(ray.get_runtime_context().get_node_id())
    depot = ray.remote(Depot).options(name=name, **beside_driver).remote(manifest)
    try:
        yield name
    finally:
        with suppress(ray.exceptions.RayError):
            ray.kill(depot)
            # What this misses goes when the next search comes to that node.
            errands = [run_on(node.id, _discard, name) for node in live_nodes()]
            ray.wait(errands, num_returns=len(errands), timeout=3)


def _put(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return [ray.put(block) for block in iter(lambda: file.read(_BLOCK), b"")]


def unpack(name: str) -> Path:
    """The folder with the files on this node. The first process to ask fetches them."""
    shared = lasting_scratch(name)
    folder, partial = shared / "files", shared / "partial"
    with FileLock(shared / "unpacking"):
        if not folder.exists():
            partial.mkdir(exist_ok=True)
            for relative, blocks in ray.get(ray.get_actor(name).manifest.remote()).items():
                (partial / relative).parent.mkdir(parents=True, exist_ok=True)
                with (partial / relative).open("wb") as file:
                    for block in blocks:
                        file.write(ray.get(block))
            partial.rename(folder)
    return folder


def _discard(name: str) -> None:
    shutil.rmtree(scratch_path(name), ignore_errors=True)
