"""Files and folders on S3, or on a server that speaks its protocol."""

import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tuneyard.core.scratch import lasting_scratch
from tuneyard.errors import InputError

REQUEST_SECONDS = 10
"""How long a request may stall before it is tried again."""

_SCHEME = "s3://"
_BLOCK = 16 * 2**20
_ONE_REQUEST = 5 * 2**20
_READS = 3
_ENDPOINT = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_OTHER_CREDENTIALS = (
    *("AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)


class S3Error(InputError, OSError):
    """S3 refused, or did not answer. A running search treats it like a disk error."""


def _first(names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def endpoint_variables() -> dict[str, str]:
    """The variables for S3's address and region. They hold no secret, so other nodes get them."""
    endpoint, region = _first(_ENDPOINT), _first(_REGION)
    if endpoint and "@" in endpoint:
        raise S3Error(
            "AWS_ENDPOINT_URL holds a password. Give the server's address alone, and the keys in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    found = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": region}
    return {name: value for name, value in found.items() if value}


def avoid_instance_metadata() -> None:
    """Keeps the AWS SDK from asking the cloud's metadata address, given keys or another server.

    A profile or a credentials file is no reason, since either may lead to the machine's role.
    """
    if _first((*_ENDPOINT, "AWS_ACCESS_KEY_ID")):
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")


def filesystem(bucket: str, delay_open: bool = True) -> Any:
    """With `delay_open` a small upload takes one request, and not three.

    It is unsafe for a large one: if the server refuses to begin it, an empty object is published.
    """
    where = endpoint_variables()
    endpoint, region = where.get("AWS_ENDPOINT_URL"), where.get("AWS_DEFAULT_REGION")
    keys = hash(tuple(map(os.environ.get, _KEYS + _OTHER_CREDENTIALS)))
    return _connect(bucket, endpoint, region, delay_open, keys)


@functools.lru_cache(maxsize=16)
def _connect(
    bucket: str, endpoint: str | None, region: str | None, delay_open: bool, keys: int
) -> Any:
    """The SDK finds the credentials itself. `keys` is only a part of the cache's key."""
    avoid_instance_metadata()
    from pyarrow import fs

    return fs.S3FileSystem(
        endpoint_override=endpoint and endpoint.rstrip("/"),
        # On AWS a bucket answers only in its own region, whichever one the shell names.
        region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
        connect_timeout=5,
        request_timeout=REQUEST_SECONDS,
        allow_delayed_open=delay_open,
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


@dataclass(frozen=True, order=True)
class S3Path:
    """The part of `pathlib.Path` that Tuneyard uses, on top of `pyarrow.fs`."""

    key: str
    """The bucket and the object's key, as `pyarrow.fs` takes them."""

    def __str__(self) -> str:
        return f"{_SCHEME}{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(f"{self.key}/{name}") if name else self

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.key.rpartition("/")[0] or self.key)

    @property
    def parents(self) -> list["S3Path"]:
        return [self.parent, *self.parent.parents] if "/" in self.key else []

    @property
    def bucket(self) -> str:
        return self.key.partition("/")[0]

    @property
    def fs(self) -> Any:
        return filesystem(self.bucket)

    def info(self) -> Any:
        with reaching(self):
            return self.fs.get_file_info(self.key)

    def exists(self) -> bool:
        return self.info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self.info().is_file

    def is_dir(self) -> bool:
        return self.info().type.name == "Directory"

    def check_bucket(self) -> None:
        """Credentials for one prefix may not ask about the bucket, so a refusal proves nothing."""
        bucket, missing = S3Path(self.bucket), False
        with suppress(S3Error):
            missing = not bucket.exists()
        if missing:
            raise InputError(f"There is no bucket {bucket}. Create it, or check its name.")

    def listing(self, recursive: bool = False) -> list[Any]:
        """pyarrow's `FileInfo` for all that is inside. Empty if there is no such folder."""
        from pyarrow.fs import FileSelector

        with reaching(self):
            return self.fs.get_file_info(FileSelector(self.key, True, recursive))

    def iterdir(self) -> list["S3Path"]:
        return [S3Path(info.path) for info in self.listing()]

    def version(self) -> frozenset[tuple[str, bytes]]:
        """The object's ETag, size and time, which change when it is replaced."""
        with reaching(self), self.fs.open_input_file(self.key) as stream:
            return frozenset(stream.metadata().items())

    def read_into(self, file: BinaryIO) -> None:
        """pyarrow reads by byte ranges, so an object replaced meanwhile has to be read again."""
        for _ in range(_READS):
            file.seek(0)
            file.truncate()
            with reaching(self), self.fs.open_input_file(self.key) as stream:
                version = frozenset(stream.metadata().items())
                try:
                    shutil.copyfileobj(stream, file, _BLOCK)
                except OSError:  # A range may lie past the end of a new, shorter object.
                    if self.version() == version:
                        raise
            if self.version() == version:
                return
        raise S3Error(f"{self} keeps changing while it is read. Try again once it is written.")

    def read_bytes(self) -> bytes:
        self.read_into(content := io.BytesIO())
        return content.getvalue()

    def write_bytes(self, content: bytes) -> None:
        """Returns once the server has it. The object appears whole, or not at all.

        pyarrow cannot abort an upload: closing a stream publishes what was written to it. So all is
        written in one call, in a thread that no signal interrupts. If a part then fails to arrive,
        pyarrow raises and publishes nothing.
        """
        fs = filesystem(self.bucket, delay_open=len(content) < _ONE_REQUEST)

        def write() -> None:
            # Left to itself, pyarrow would pack a file whose name ends in .gz once more.
            with reaching(self), fs.open_output_stream(self.key, compression=None) as stream:
                stream.write(content)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(write).result()

    def remove(self) -> None:
        """A file, or a folder with all that is in it."""
        with reaching(self), suppress(FileNotFoundError):
            if (info := self.info()).is_file:
                self.fs.delete_file(self.key)
            elif info.type.name == "Directory":
                self.fs.delete_dir(self.key)


Place = Path | S3Path


def is_s3(given: object) -> bool:
    return str(given).lower().startswith(_SCHEME)


def place(given: str | os.PathLike[str] | S3Path) -> Place:
    """What a user named: an address on S3, or a path, which is made absolute."""
    if isinstance(given, S3Path):
        return given
    if not is_s3(given):
        if scheme := re.match(r"\w+://", str(given)):
            raise InputError(f"{scheme[0]} is not supported. Give a path, or s3://BUCKET/NAME.")
        return Path(given).expanduser().resolve()
    parts = [part for part in str(given)[len(_SCHEME) :].split("/") if part]
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0]) or {".", ".."} & set(parts):
        # It is not repeated here, since it may hold a secret.
        raise InputError(
            "An address on S3 reads s3://BUCKET/NAME. Keys go in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and another server's address in AWS_ENDPOINT_URL."
        )
    return S3Path("/".join(parts))


_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def side_by_side(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps in threads, since a request spends most of its time waiting."""
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def upload_file(source: Path, target: S3Path) -> None:
    import pyarrow

    with pyarrow.memory_map(str(source)) as file:
        target.write_bytes(file.read_buffer())


def upload(source: Path, target: S3Path, seal: str) -> None:
    """Copies a folder's content into `target`. The file named `seal` goes last."""
    paths = {target / path.relative_to(source).as_posix(): path for path in source.rglob("*")}

    def send(remote: S3Path) -> None:
        if paths[remote].is_file():
            upload_file(paths[remote], remote)
        elif not any(paths[remote].iterdir()):
            with reaching(remote):
                remote.fs.create_dir(remote.key)

    side_by_side(send, paths.keys() - {target / seal})
    if target / seal in paths:
        send(target / seal)


def _download_file(source: S3Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        source.read_into(file)


def download(source: S3Path, target: Path) -> None:
    """Copies a folder's content into `target`."""
    files = []
    for info in source.listing(recursive=True):
        relative = Path(info.path.removeprefix(f"{source.key}/"))
        if relative.is_absolute() or ".." in relative.parts:
            continue  # A key may hold anything, but nothing is written outside the target.
        if info.is_file:
            files.append((S3Path(info.path), target / relative))
        else:
            (target / relative).mkdir(parents=True, exist_ok=True)
    side_by_side(lambda pair: _download_file(*pair), files)


def local_copy(source: Place) -> Path:
    """A file or folder on this machine, under the same name, until this process ends.

    A file is downloaded once, unless it changes. If S3 has no such thing, the path is absent too.
    """
    if isinstance(source, Path):
        return source
    if source.is_file():
        return _copy_of_file(source, source.version())
    download(source, copy := _new_copy(source))
    return copy


@functools.cache
def _copy_of_file(source: S3Path, version: object) -> Path:
    _download_file(source, copy := _new_copy(source))
    return copy


def _new_copy(source: S3Path) -> Path:
    return Path(tempfile.mkdtemp(dir=lasting_scratch())) / source.name


def local_folder(value: Any) -> Any:
    """A flag's value, in which the address of a folder on S3 has become that of a local copy."""
    if isinstance(value, dict):
        return {name: local_folder(item) for name, item in value.items()}
    if isinstance(value, str) and is_s3(value) and (folder := place(value)).is_dir():
        return str(local_copy(folder))
    return value
