"""The flags of the commands other than a search."""

from tuneyard.flags import Flags, ReadFlags, flag


class PredictFlags(ReadFlags):
    data: str | None = flag(None, "The rows to predict.")
    output: str | None = flag(None, "The file to write. Its ending sets the format.")


class StatusFlags(Flags):
    as_json: bool = flag(False, "Print every trial's history as JSON.", alias="json")


class SyncFlags(Flags):
    mlflow: str | None = flag(None, "The tracking URI. Default: the search's own.")


class PushFlags(Flags):
    repo: str | None = flag(None, "The repository: NAME or OWNER/NAME.")
    public: bool = flag(False, "Let anyone see it. Default: private.")
