"""Connects to S3 as the AWS variables say, and words its errors."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError

REQUEST_SECONDS = 10
"""How long a request may stall before it is tried again."""

_ENDPOINT = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_OTHER_CREDENTIALS = (
    *("AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)


class S3Error(InputError, OSError):
    """S3 refused, or did not answer. To a running search it is a fault of the disk."""


def _first(names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def whereabouts() -> dict[str, str]:
    """The variables that say where S3 is. They hold no secret, so they may go to other nodes."""
    endpoint, region = _first(_ENDPOINT), _first(_REGION)
    if endpoint and "@" in endpoint:
        raise S3Error(
            "AWS_ENDPOINT_URL holds a password. Give the server's address alone, and the keys in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    found = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": region}
    return {name: value for name, value in found.items() if value}


def avoid_instance_metadata() -> None:
    """The AWS SDK would ask the cloud's metadata address too. Only this variable stops it."""
    file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or Path.home() / ".aws" / "credentials"
    if _first(_ENDPOINT + _KEYS + _OTHER_CREDENTIALS) or os.access(file, os.R_OK):
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def filesystem(bucket: str) -> Any:
    where = whereabouts()
    keys = hash(tuple(map(os.environ.get, _KEYS + _OTHER_CREDENTIALS)))
    return _connect(bucket, where.get("AWS_ENDPOINT_URL"), where.get("AWS_DEFAULT_REGION"), keys)


@functools.lru_cache(maxsize=8)
def _connect(bucket: str, endpoint: str | None, region: str | None, keys: int) -> Any:
    """The SDK finds the credentials itself. `keys` only makes new ones connect anew."""
    avoid_instance_metadata()
    from pyarrow import fs

    return fs.S3FileSystem(
        endpoint_override=endpoint and endpoint.rstrip("/"),
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=5,
        request_timeout=REQUEST_SECONDS,
        allow_delayed_open=True,  # A small file then takes one request, and not three.
    )


@contextmanager
def reaching(address: object) -> Iterator[None]:
    """A missing object stays a `FileNotFoundError`. Every other fault becomes an `S3Error`."""
    try:
        yield
    except (FileNotFoundError, S3Error):
        raise
    except (OSError, ValueError) as error:
        raise S3Error(f"{address}: {_advice(str(error))} ({error})") from error


def _advice(said: str) -> str:
    if "NO_SUCH_BUCKET" in said or ("Bucket" in said and "not found" in said):
        return "there is no such bucket. Create it first."
    if "while the bucket is located in" in said:
        return "the bucket is in another region. Set AWS_REGION to that one."
    if any(sign in said for sign in ("ACCESS_DENIED", "ACCESS_KEY", "SIGNATURE", "Token")):
        return (
            "access is denied. Give this machine credentials that may list, read, write and delete "
            "there, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if "NETWORK_CONNECTION" in said or "TIMEOUT" in said:
        return f"{_first(_ENDPOINT) or 'S3'} does not answer. Check it, and AWS_ENDPOINT_URL."
    return "the request failed."
