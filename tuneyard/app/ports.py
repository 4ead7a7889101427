"""Ports on loopback."""

import socket
from contextlib import suppress

from tuneyard.errors import InputError

HOST = "127.0.0.1"


def listen(asked: int | None, usual: int, flag: str) -> socket.socket:
    """On the port that was asked for, or else on the first free one from `usual` on."""
    if asked is None:
        for port in range(usual, usual + 20):
            with suppress(OSError):
                return socket.create_server((HOST, port))
    try:
        return socket.create_server((HOST, asked or 0))
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(
            f"{flag} {asked} cannot be used: {reason}. Name another, or leave the flag out."
        ) from None
