"""The `CreateTrainingJob` request. The search's settings travel in its folder, not in here."""

import math
from typing import Any

from tuneyard.launch.sagemaker import limits, machines
from tuneyard.launch.sagemaker.record import JobRecord, Layout

_CHANNEL = "tuneyard"
_VOLUME_GB = 100
"""It may not exceed an instance's own disk, of which ml.g4dn.xlarge has 125 GB."""


def build_request(
    record: JobRecord, layout: Layout, role_arn: str, instances: int, framework: str
) -> dict[str, Any]:
    job = record.flags
    seconds = math.ceil(job.max_hours * 3600)
    stopping = {"MaxRuntimeInSeconds": seconds}
    if job.spot:  # It may wait for capacity as long as it may run.
        stopping["MaxWaitTimeInSeconds"] = min(2 * seconds, limits.MOST_HOURS * 3600)
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": f"{layout.channel(record.name)}/",
        "S3DataDistributionType": "FullyReplicated",
    }
    image = job.image or machines.stock_image(framework, job.instance_type, record.region)
    request = {
        "TrainingJobName": record.name,
        "RoleArn": role_arn,
        "AlgorithmSpecification": {
            "TrainingImage": image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": ["python3", f"/opt/ml/input/data/{_CHANNEL}/bootstrap.py"],
        },
        "InputDataConfig": [{"ChannelName": _CHANNEL, "DataSource": {"S3DataSource": source}}],
        "OutputDataConfig": {"S3OutputPath": str(layout.root)},
        "ResourceConfig": {
            "InstanceType": job.instance_type,
            "InstanceCount": instances,
            "VolumeSizeInGB": _VOLUME_GB,
        },
        "StoppingCondition": stopping,
        "EnableManagedSpotTraining": job.spot,
        "Environment": {"AWS_DEFAULT_REGION": record.region},
    }
    limits.check_request(request)
    return request
