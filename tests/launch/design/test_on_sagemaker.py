"""Rows as jobs. That a job's hosts really train is tested with the launcher."""

from pathlib import Path

import pandas as pd
import pytest
from support.sagemaker import sagemaker  # noqa: F401

from tuneyard.core.s3 import place
from tuneyard.errors import InputError, SearchFailed
from tuneyard.launch.design.run import run_design
from tuneyard.launch.sagemaker import jobs
from tuneyard.launch.sagemaker.aws import Account, AwsError
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def service(sagemaker):  # noqa: F811
    return sagemaker


def test_each_row_is_a_job_on_its_nodes_that_reads_the_staged_data(table, service, bucket):
    service.on_create = lambda job: job.end("Failed", FailureReason="No capacity.")
    flags = {"role": service.role, "bucket": service.bucket, "mlflow": "off"}
    with pytest.raises(SearchFailed, match="2 of 2"):
        run_design(table({}, {"num_nodes": 2}), flags)
    assert [job["ResourceConfig"]["InstanceCount"] for job in service.requests] == [1, 2]
    results = pd.read_csv("results/plan/results.csv")
    assert results.error.str.contains("No capacity").all()
    spec = SearchFolder.find(results.folder[1]).read_spec()
    assert spec.data["data"] == f"{bucket}/datasets/reviews/60"
    assert (spec.num_nodes, spec.params["batch_size"].values) == (2, [16])

    with pytest.raises(SearchFailed, match="1 of 1"):
        run_design(table({"num_nodes": 2}), flags)
    assert len(service.requests) == 3, "A failed row is tried again"
    assert pd.read_csv("results/plan/results.csv").folder.tolist() == [results.folder[1]]


def test_no_job_is_started_beside_one_that_is_out_of_reach(table, service, monkeypatch, capsys):
    def offline(account, name):
        raise AwsError("The network is down.")

    monkeypatch.setattr(Account, "status", offline)
    monkeypatch.setattr(jobs, "PAUSE", 0)
    flags = {"role": service.role, "bucket": service.bucket, "mlflow": "off"}
    with pytest.raises(SearchFailed, match="Row 1's job is out of reach"):
        run_design(table({}, {"num_nodes": 2}), flags)
    assert len(service.requests) == 1 and "sagemaker stop s3://" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"role": "absent"}, "absent"),
        ({"instance_type": "ml.g4dn.xlarg"}, "Did you mean"),
        ({"gpu": "4"}, "With --instance_type"),
        ({"bucket": "absent-bucket"}, "There is no bucket"),
        ({"bucket": None}, 'Row 1 .* "s3_bucket": A job needs one'),
    ],
)
def test_bad_job_settings_are_refused_before_anything_is_staged(
    table, service, bucket, flags, said
):
    with pytest.raises(InputError, match=said):
        run_design(table(), {"role": service.role, "bucket": service.bucket} | flags)
    assert place(bucket).listing() == service.requests == [] and not Path("results").exists()
