"""What is asked of SageMaker, and what is refused before that."""

import json
import re
import socket
import sys

import boto3
import botocore.credentials
import botocore.session
import pytest
from botocore.validate import validate_parameters
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cluster import KEYS
from support.running import WALK
from support.sagemaker import make_role

from tuneyard.cli.main import run
from tuneyard.core.s3 import place
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.aws import check_request, instance_types
from tuneyard.launch.sagemaker.settings import OFFERED, machine, unique_name

SERVICE = botocore.session.Session().get_service_model("sagemaker")
ARN = "arn:aws:iam::123456789012:role/Trainer"


def is_valid_name(name):
    rules = SERVICE.shape_for("TrainingJobName").metadata
    return len(name) <= rules["max"] and re.fullmatch(rules["pattern"], name)


@pytest.fixture
def dry_run(monkeypatch, capsys):
    """Gives the printed request. Any connection, or any search for credentials, fails the test."""

    def forbidden(*arguments, **options):
        pytest.fail("a dry run reached out")

    monkeypatch.setattr(socket.socket, "connect", forbidden)
    monkeypatch.setattr("tuneyard.core.s3.filesystem", forbidden)
    monkeypatch.setattr(botocore.session.Session, "__init__", forbidden)
    monkeypatch.setattr(botocore.credentials, "create_credential_resolver", forbidden)

    def dry_run(*arguments):
        usual = ["--bucket", "lab", "--region", "eu-west-1", "--dry_run"]
        assert run(["sagemaker", *map(str, arguments), *usual]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return dry_run


def test_dry_run_prints_a_request_that_fits_the_service_model(dry_run, tmp_path):
    request = dry_run(WALK, "--role", ARN, "--spot", "--instance_count", 3, "--max_hours", 500)
    validate_parameters(request, SERVICE.operation_model("CreateTrainingJob").input_shape)
    assert is_valid_name(request["TrainingJobName"]) and request["RoleArn"] == ARN
    assert request["ResourceConfig"]["InstanceCount"] == 3 and request["EnableManagedSpotTraining"]
    stopping = request["StoppingCondition"]
    assert 500 * 3600 == stopping["MaxRuntimeInSeconds"] <= stopping["MaxWaitTimeInSeconds"]
    assert stopping["MaxWaitTimeInSeconds"] <= 28 * 86400
    assert request["AlgorithmSpecification"]["TrainingImage"].startswith(
        "763104351884.dkr.ecr.eu-west-1.amazonaws.com/pytorch:"
    )
    assert not list(tmp_path.iterdir())


def test_generate_gets_torchs_image(dry_run):
    request = dry_run("generate", "--role", ARN, "--data", "s3://lab/a.jsonl", "--messages", "chat")
    assert "/pytorch:" in request["AlgorithmSpecification"]["TrainingImage"]


def test_dry_run_leaves_data_on_s3_unread_and_picks_the_frameworks_image(dry_run):
    table = ["table", "--role", "Trainer", "--data", "s3://lab/a.csv", "--target", "y"]
    for backend, image in {"auto": "/pytorch:", "tensorflow": "/tensorflow-training:"}.items():
        request = dry_run(*table, "--backend", backend)
        assert image in request["AlgorithmSpecification"]["TrainingImage"]
    model = ["--model_name_or_path", "google/bert_uncased_L-2_H-128_A-2", "--num_nodes", 2]
    text = dry_run("text", "--role", "Trainer", "--data", "s3://lab/a.csv", *model)
    assert text["TrainingJobName"].startswith("bert-uncased-L-2-H-128-A-2-")
    assert text["ResourceConfig"]["InstanceCount"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--instance_count 2 --trials 2", None),
        ("--instance_count 3 --trials 2", "At most 2 of the 3 instances"),
        ("--instance_type ml.g5.12xlarge --trials 1", "use 1 of the job's 4 GPUs"),
        ("--gpu 0", "use 0 of the job's 1 GPU"),
    ],
)
def test_what_would_be_billed_and_idle_is_warned_of(flags, warning, capsys):
    usual = ["--role", ARN, "--bucket", "lab", "--region", "eu-west-1", "--dry_run"]
    assert run(["sagemaker", str(WALK), *usual, *flags.split()]) == 0
    said = capsys.readouterr().err
    assert warning in said if warning else "billed" not in said


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.text(max_size=200)
    | st.text("aZ9._-/", min_size=30, max_size=130)
    | st.sampled_from(["meta-llama/Llama-3.2-1B", "a" * 39 + "_b", "/models/模型/", "---"])
)
@pytest.mark.slow
def test_job_name_made_from_anything_is_valid_and_unique(model_id):
    first, second = unique_name(model_id), unique_name(model_id)
    assert is_valid_name(first) and first != second


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"Environment": {"A": "x" * 513}}, "at most 512"),
        ({"AlgorithmSpecification": {"ContainerEntrypoint": ["x" * 257]}}, "at most 256"),
        ({"TrainingJobName": "a_b"}, "does not match"),
        ({"ResourceConfig": {"InstanceType": "ml.big"}}, 'cannot be "ml.big"'),
        ({"StoppingCondition": {"MaxRuntimeInSeconds": 0}}, "at least 1"),
    ],
)
def test_limits_that_boto3_lets_through_are_checked(change, complaint):
    with pytest.raises(InputError, match=complaint):
        check_request({"TrainingJobName": "a", "RoleArn": ARN} | change)


def test_hyperparameter_named_debug_is_not_taken_for_the_flag(dry_run, tmp_path):
    space = "from ray import tune\nfrom tuneyard import SearchSpace\n"
    space += "class Quiet(tune.Trainable):\n    def step(self): return {'loss': 1}\n"
    space += "SPACE = SearchSpace(Quiet, {'debug': tune.choice([1, 2])}, metric='loss', stop=1)\n"
    (tmp_path / "quiet_space.py").write_text(space)
    assert dry_run("quiet_space.py", "--role", ARN, "--debug=2")["RoleArn"] == ARN


def test_every_instance_type_can_be_sized():
    assert set(OFFERED) <= set(instance_types())
    sizes = {name: machine(name) for name in instance_types()}
    shown = ["ml.m5.large", "ml.g4dn.xlarge", "ml.g5.12xlarge", "ml.g5.16xlarge", "ml.p4d.24xlarge"]
    found = [(sizes[name].cpus, sizes[name].gpus) for name in shown]
    assert found == [(2, 0), (4, 1), (48, 4), (64, 1), (96, 8)]


REFUSALS = [
    ({"role": None}, "Give --role"),
    ({"role": "my role"}, '--role cannot be "my role"'),
    ({"role": "arn:aws:iam::123:role/x"}, "--role cannot be"),
    ({"role": "Nobody"}, 'no role "Nobody"'),
    ({"role": ARN}, 'no role "Trainer"'),
    ({"bucket": None}, "Give --bucket"),
    ({"bucket": "My_Bucket"}, "cannot be a bucket"),
    ({"bucket": "not-there"}, "There is no bucket s3://not-there"),
    ({"output": "results/here"}, "where the job cannot write"),
    ({"output": "s3://another/x"}, "is not in --bucket"),
    ({"region": "eu-west-1"}, "Give --region us-east-1"),
    ({"region": "Ireland"}, "not an AWS region"),
    ({"region": "af-south-1"}, "Give --image"),
    ({"instance_type": "g5.xlarge"}, 'Did you mean "ml.g5.xlarge"'),
    ({"instance_type": "ml.p3.2xlarge"}, "no longer supports"),
    ({"instance_type": "ml.m5.large", "gpu": 1}, "has no GPU"),
    ({"instance_count": 0}, "--instance_count cannot be"),
    ({"num_nodes": 2}, "spreads one transformer trial"),
    ({"job_name": "org/model_v1"}, "--job_name cannot be"),
    ({"job_name": "x" * 64}, "--job_name cannot be"),
    ({"image": "python:3.12"}, "from ECR"),
    ({"max_hours": 700}, "28 days"),
    ({"address": "auto"}, "Leave out --address"),
    ({"debug": True}, "Leave out --debug. A debugger cannot be attached to a job"),
    ({"tuneyard_address": "auto"}, "Leave out --address"),
    ({"tuneyard_debug": True}, "Leave out --debug"),
    ({"tuneyard_keep_alive": True}, "Leave out --keep_alive"),
    ({"push": "me/model"}, "Only text models"),
    ({"trails": 3}, "Did you mean --trials"),
    ({"instance_typ": "ml.m5.large"}, "Did you mean --instance_type"),
]


@pytest.mark.slow
def test_bad_settings_are_refused_before_anything_is_uploaded(sagemaker, launch, bucket):
    sagemaker.on_create = lambda job: job.end("Stopped")  # Or a missed refusal would hang.
    unfit = [
        ({"role": make_role("ec2.amazonaws.com")}, "trust policy"),
        ({"role": f"arn:aws:iam::123456789012:role/{sagemaker.role}"}, "role/service-role/"),
    ]
    for flags, complaint in REFUSALS + unfit:
        assert complaint in launch(WALK, **flags, expect=2), flags
    for name in ("num_nodes", "tuneyard_num_nodes"):
        assert "needs as many instances" in launch("text", instance_count=1, **{name: 2}, expect=2)
    assert not place(bucket).listing(recursive=True) and not sagemaker.jobs


@pytest.mark.slow
def test_missing_boto3_or_credentials_are_explained(sagemaker, launch, monkeypatch, tmp_path):
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "No AWS credentials" in launch(WALK, expect=2)
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert "[sagemaker]" in launch(WALK, expect=2)


@pytest.mark.slow
def test_moto_takes_the_request_and_its_empty_job_is_no_success(sagemaker, launch, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL_SAGEMAKER")
    name = f"job-{sagemaker.bucket}"
    assert "search is not finished" in launch(WALK, job_name=name, expect=1)
    job = boto3.client("sagemaker", "us-east-1").describe_training_job(TrainingJobName=name)
    assert job["RoleArn"].endswith(f":role/service-role/{sagemaker.role}")
    again = launch(WALK, job_name=name, output=f"s3://{sagemaker.bucket}/b", expect=2)
    assert "a name can be used once" in again
