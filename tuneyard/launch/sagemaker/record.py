"""What a search folder holds about its jobs, in `sagemaker/`."""

from pydantic import BaseModel

from tuneyard.core.s3 import Place, S3Path
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.settings import SageMakerFlags
from tuneyard.search.state import SearchState
from tuneyard.store.results import search_status


class JobRecord(BaseModel):
    """The search's latest job. It is written before the job is created, which may then fail."""

    name: str
    subject: str
    """What the next job's name is made from."""
    region: str
    flags: SageMakerFlags
    mlflow: str = "off"
    """Where the machine that follows the job mirrors it. The job itself mirrors nothing."""
    uploaded: dict[str, str] = {}
    """By flag, the local folders that the spec now names by their copies."""
    runs_before: int = 0
    """How many runs the journal held when the job was asked for."""


def is_finished(state: SearchState, latest: JobRecord | None) -> bool:
    """An extended search's journal says "finished" too, until a job has begun on the extension."""
    begun = len(state.runs) > (latest.runs_before if latest else 0)
    return begun and search_status(state, running=False) == "finished"


class Layout:
    def __init__(self, search: Place) -> None:
        if not isinstance(search, S3Path):
            raise InputError(
                f"{search} is on this machine, and a job's search is on S3. Name s3://BUCKET/NAME."
            )
        self.root = search / "sagemaker"
        self.inputs = self.root / "inputs"
        self._record = self.root / "job.json"

    def channel(self, job_name: str) -> S3Path:
        """SageMaker copies this to every host."""
        return self.root / job_name / "input"

    def meeting(self, job_name: str) -> S3Path:
        """Tells the other hosts how to join the first, until all have."""
        return self.root / job_name / "head.json"

    def read(self) -> JobRecord | None:
        try:
            return JobRecord.model_validate_json(self._record.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise InputError(
                f"{self._record} is damaged, or from a newer Tuneyard. Upgrade; or see that its "
                "job is not running, and delete it."
            ) from None

    def write(self, record: JobRecord) -> None:
        self._record.write_bytes(f"{record.model_dump_json(indent=2)}\n".encode())
