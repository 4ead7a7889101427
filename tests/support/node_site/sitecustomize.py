"""Loaded by every Python process of a test cluster's nodes. It keeps the driver's files from them.

One machine has one disk, so an audit hook refuses to open or list anything in the folders that
HIDDEN_FROM_NODES names. The installed libraries stay in sight, even inside such a folder.
"""

import errno
import gc
import os
import sys

if __name__ == "sitecustomize":  # Not where a fork runs this file.
    from stand_in import hand_over

    hand_over(__file__)

_HIDDEN = tuple(f"{folder}/" for folder in os.environ["HIDDEN_FROM_NODES"].split(os.pathsep))
_EVENTS = frozenset(("open", "os.listdir", "os.scandir"))


def _hide(event, arguments):
    if event in _EVENTS and isinstance(arguments[0], str | os.PathLike):
        path = f"{os.fspath(arguments[0])}/"
        if path.startswith(_HIDDEN) and not path.startswith(f"{sys.prefix}/"):
            raise FileNotFoundError(errno.ENOENT, "Not on this node", path[:-1])


sys.addaudithook(_hide)
gc.set_threshold(100_000)  # As in ../site, whose place this file takes.
