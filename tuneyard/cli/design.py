"""The `design` command."""

from typing import Any

from tuneyard.cli.words import at_most_one
from tuneyard.errors import InputError
from tuneyard.launch.design.flags import DesignFlags

__all__ = ["DesignFlags", "design"]


def design(*words: str, **flags: Any) -> None:
    """Stage the data for an experimental-design table, and run its rows.

    Each row fine-tunes one transformer. The columns are dataset_name, automodel_name,
    dataset_size, num_nodes, epochs and per_device_train_batch_size; optionally s3_bucket, lr,
    warmup and weight_decay. Others are carried into the results. Run the same command again to go
    on: only what is missing is done.

    These flags of a search apply to every row:
      data      --first_sequence, --second_sequence, --label, --test and the other text flags
      training  --metric, and --lr, --warmup and --weight_decay for rows that leave them out
      on Ray    --address, --cpu, --gpu, --mlflow, --dashboard
      as jobs   --role, --region, --bucket, --instance_type, --spot, --image, --max_hours
    """
    if not (file := at_most_one(words)):
        raise InputError("design needs a table: design FILE. examples/design.csv is one.")

    from tuneyard.launch.design.run import run_design

    run_design(file, flags)
