"""The flags of `design` itself."""

from tuneyard.flags import Flags, flag


class DesignFlags(Flags):
    output: str | None = flag(
        None, "The design's folder, or s3://... Default: results/<the table's name>."
    )
    stage_only: bool = flag(False, "Stage the data, and run no row.")
    dry_run: bool = flag(False, "Check every row and print the plan.")
    seed: int = flag(324, "Seeds the choice of rows, the split and training.", ge=0, lt=2**32)
