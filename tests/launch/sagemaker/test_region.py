"""`status`, `predict`, `sync` and the rest reach a job's folder whatever region the shell has."""

import os

import pytest
from support.cluster import KEYS

from tuneyard.core.s3 import filesystem


@pytest.mark.parametrize("variable", [None, "AWS_REGION", "AWS_DEFAULT_REGION"])
def test_bucket_on_aws_is_reached_in_its_own_region(variable, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (KEYS | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    if variable:
        monkeypatch.setenv(variable, "ap-south-1")
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", {"in-ireland": "eu-west-1"}.get)
    assert filesystem("in-ireland").region == "eu-west-1"  # Connecting sends no request.
