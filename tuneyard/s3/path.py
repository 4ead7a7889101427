"""An address on S3, with the few methods of `pathlib.Path` that a search folder needs."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError
from tuneyard.s3.connection import S3Error, filesystem, reaching

_SCHEME = "s3://"


@dataclass(frozen=True, order=True)
class S3Path:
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

    def read_bytes(self) -> bytes:
        """pyarrow asks for the size and then for that many bytes, of what may be a new object."""
        while True:
            with reaching(self), self.fs.open_input_file(self.key) as file:
                content = file.read()
            if len(content) == self.info().size:
                return content

    def write_bytes(self, content: bytes) -> None:
        """Returns once the server has it. An object appears whole, or not at all."""
        with reaching(self), self.fs.open_output_stream(self.key, compression=None) as stream:
            stream.write(content)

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
