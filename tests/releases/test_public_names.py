"""What users' programs rely on. Names may be added here, and never taken away."""

import re

import pytest

import tuneyard
from tuneyard.cli.main import run

NAMES = """
AutoClassifier AutoRegressor
InputError KerasModel KerasTrainable SearchFailed SearchSpace TransformerModel TransformerTrainable
Tuner TuneyardError export hyperparameter_search load run search
"""
SEARCH_FLAGS = """
address backend checkpoint_at_end checkpoint_freq columns concurrency cpu dashboard data debug
dataset_name dataset_size date_order decimal distributed drop dry_run encoding epoch_timeout
features first_sequence gpu grace_period hub keep keep_alive label labels max_length metric mlflow
mode model_name_or_path na_values num_nodes output patience per_device_eval_batch_size precision
preprocessor push ragged reduction_factor restore resume sampler schedule second_sequence seed
sep sheet split stop strict_resources subset_name target task test time_budget trials
trust_remote_code val val_first_sequence val_label val_second_sequence
class_weight cv ensemble label_smoothing positive refit sample_weight test_size threshold val_size
constraint plateau target_score warm_start register tensorboard rank
eval_every prompt response messages detach
"""
COMMAND_FLAGS = {
    "script": "",
    "logs": "trial follow",
    "list": "json",
    "stop": "trial",
    "steer": "add trials time_budget concurrency",
    "spaces": "",
    "status": "json watch",
    "predict": "data output columns sep encoding sheet na_values decimal date_order ragged "
    "probabilities interval",
    "evaluate": "data json columns sep encoding sheet na_values decimal date_order ragged",
    "confirm": "top seeds cpu gpu concurrency address mlflow dashboard debug data val test detach",
    "export": "trial output cpu gpu address debug data val test",
    "report": "",
    "compare": "json output",
    "remove": "yes",
    "sync": "mlflow",
    "doctor": "json",
    "ui": "port mlflow_port mlflow",
    "design": "output stage_only dry_run seed",
    "sagemaker": "role region bucket instance_type instance_count spot job_name image max_hours",
    "push": "repo public",
}


def listed_flags(capsys, *command):
    assert run([*command, "--help"]) == 0
    return set(re.findall(r"^  --(\w+)  ", capsys.readouterr().out, re.MULTILINE))


def test_python_names():
    assert tuneyard.__all__ == NAMES.split()
    assert all(callable(getattr(tuneyard, name)) for name in NAMES.split())


def test_search_flags(capsys):
    assert listed_flags(capsys) == set(SEARCH_FLAGS.split())


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_flags(capsys, command):
    assert listed_flags(capsys, command) == set(COMMAND_FLAGS[command].split())
