"""The requests to steer or stop a search. Each waits in its folder, as a file, for an answer."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from tuneyard.core.s3 import Place
from tuneyard.decisions.records import Steered
from tuneyard.store import storage


class Requests:
    def __init__(self, search: Place) -> None:
        self._folder = search / ".tuneyard.requests"

    def open(self) -> None:
        """The search does this itself, so that the folder is its owner's and not a sender's."""
        storage.make_folder(self._folder)

    def send(self, request: Steered) -> None:
        self.open()
        storage.write_file(self._folder / f"{request.request}.json", request.model_dump_json())

    def files(self) -> list[Place]:
        with suppress(OSError):  # They are looked for again soon.
            return [file for file in self._folder.iterdir() if file.name.endswith(".json")]
        return []

    def take(self) -> Iterator[Steered]:
        """The oldest first. Each file goes only once the caller has dealt with it."""
        for file in sorted(self.files(), key=str):
            name = file.name.removesuffix(".json")
            try:
                request = Steered.model_validate_json(file.read_bytes())
            except ValidationError:
                problem = f"{file.name} is cut short, or is no request. Send it again with steer."
                request = Steered(request=name, refused=problem)
            except (PermissionError, IsADirectoryError) as error:
                problem = f"The search cannot read {file.name}: {error.strerror}. Check your umask."
                request = Steered(request=name, refused=problem)
            except OSError:
                return
            yield request
            with suppress(OSError):  # The journal has its name, so it is not answered twice.
                storage.remove(file)
