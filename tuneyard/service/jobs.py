"""Submits a search's supervisor as a Ray job."""

import json
import os
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray.exceptions import AuthenticationError

from tuneyard.core.package import copy_package
from tuneyard.core.process import environment
from tuneyard.core.s3 import endpoint_variables
from tuneyard.engine import ray_compat
from tuneyard.errors import InputError
from tuneyard.service import supervisor
from tuneyard.store.folder import SearchFolder


def _token_header() -> dict[str, str]:
    """Ray's job client sends the token only under RAY_AUTH_MODE, which a laptop may well lack."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    token = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")
    return {"authorization": f"Bearer {token.strip()}"} if token else {}


class RayJob:
    def __init__(self, address: str) -> None:
        """Checks that the cluster answers, and takes this machine's token."""
        from ray.job_submission import JobSubmissionClient

        if not re.fullmatch(r"https?://[^@\s]+", address):
            raise InputError(
                "--address reads http://HEAD:8265. The token goes in RAY_AUTH_TOKEN.", "address"
            )
        self.address, self.id = address.rstrip("/"), ""
        with self._reaching(), environment(RAY_API_SERVER_ADDRESS=self.address):
            self._client = JobSubmissionClient(self.address, headers=_token_header())

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            with ray_compat.quiet():
                yield
        except AuthenticationError:
            fix = "Copy the head's ~/.ray/auth_token here, or put its text in RAY_AUTH_TOKEN."
            problem = f"The cluster at {self.address} wants its token, and got none or another."
            raise InputError(f"{problem} {fix}", "address") from None
        except RuntimeError as error:
            raise InputError(
                f"The cluster at {self.address} answered: {error}", "address"
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Ray dashboard takes jobs at {self.address}: {error}\nStart the head with "
                "--dashboard-host 0.0.0.0, or forward its port 8265.",
                "address",
            ) from None

    def submit(
        self, folder: SearchFolder, owner: str, arguments: list[str], handover: str, scratch: Path
    ) -> None:
        """Only Tuneyard's own code goes this way. The user's travels in the search folder."""
        home = copy_package(scratch / "job" / "tuneyard").parent
        variables = {
            name: os.environ[name] for name in os.environ.keys() & {"MLFLOW_EXPERIMENT_NAME"}
        }
        variables |= {supervisor.HANDOVER: handover}
        variables |= {supervisor.S3_VARIABLES: json.dumps(endpoint_variables())}
        start = f"from {supervisor.__name__} import main; main()"
        name = re.sub(r"[^\w-]", "_", f"{owner}-{folder.path.name}", flags=re.ASCII)[:60]
        with self._reaching():
            self.id = self._client.submit_job(
                entrypoint=shlex.join(["python", "-c", start, *arguments]),
                submission_id=f"{name}-{uuid.uuid4().hex[:6]}",
                runtime_env={"working_dir": str(home), "env_vars": variables},
                metadata={"tuneyard.folder": str(folder.path), "tuneyard.owner": owner},
            )

    def is_alive(self) -> bool:
        with self._reaching():
            return not self._client.get_job_status(self.id).is_terminal()

    def output(self) -> str:
        with self._reaching():
            printed = self._client.get_job_logs(self.id)
            own = re.sub(r"(?s)\A.*?Running entrypoint for job [^\n]*\n", "", printed)
            return own or str(self._client.get_job_info(self.id).message)
