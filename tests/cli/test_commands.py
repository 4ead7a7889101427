import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from support.running import ROOT, WALK
from support.simulation import make_folder, simulate

from tuneyard.cli.arguments import call
from tuneyard.cli.main import run
from tuneyard.core.s3 import place, upload
from tuneyard.report.terminal import plain


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("a --gpus 2", "Did you mean --gpu?"),
        ("a --tuneyard_resume x", "no flag --tuneyard_resume"),
        ("a --batchsize 3", "Did you mean --batch_size?"),
        ("tabel", 'Did you mean "table"?'),
        ("stats", 'Did you mean "status"?'),
        ("a --target tmep", 'Did you mean "temp"?'),
        ("a --schedule ahsa", 'Did you mean "asha"?'),
        ("a --optimizer adma", 'Did you mean "Adam"?'),
        ("a --metric val_los", 'Did you mean "val_loss"?'),
        ("a --set l=3", 'Did you mean "lr"?'),
        ("a --lr logunifrom(1,2)", 'Did you mean "loguniform"?'),
        ("a --lr loguniform(0.1,1)", "--schedule random"),
        ("b --lr uniform(2,1)", "empty range"),
        ("b --batch_size uniform(8,64)", "whole number"),
        ("a --lr fast", "takes numbers"),
        ("a --lr -1", "above 0"),
        ("a --lr", "needs a value"),
        ("a --stop", "needs a value"),
        ("a --stop 0", "greater than 0"),
        ("a --gpu two", "valid number"),
        ("a --lr 1 --lr 2", "given twice"),
        ("a b", '"b" was not expected'),
        ("a --data nothing.csv --target y", "nothing.csv"),
        ("a --mlflow ./mlruns", "sqlite:///mlflow.db"),
        ("a --register it --mlflow off", "--register needs MLflow"),
        ("a --register a/b", "Use letters"),
        ("a --constraint predict_s<=5", 'Did you mean "predict_ms"?'),
        ("a --constraint parameters<=5 --ensemble 3", "--ensemble cannot go with"),
        ("a --restore nowhere", "not a folder"),
        ("a --gpu 64 --strict_resources", "Lower --gpu"),
        ("a --cpu 4096", "Lower --cpu"),
        ("--resume nowhere", "does not exist"),
        ("--stop 3", "Name a space"),
        ("missing.py", "does not exist"),
        ("sagemaker --model tabel", 'Did you mean "table"?'),
        ("status --jsno", "Did you mean --json?"),
        ("predict . --data x.csv", "needs all three"),
    ],
)
def test_bad_input_exits_2_with_the_fix_and_creates_nothing(argv, message, capsys, tmp_path):
    assert run(argv.split()) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_refused_search_leaves_no_process():
    before = psutil.Process().children()
    assert run(["a", "--stop", "0"]) == 2
    assert set(psutil.Process().children()) <= set(before)


def test_arguments_reach_the_command_as_they_were_typed():
    received = []
    typed = "--dry-run 2020 --target 1,2 --set a=1 --set b=2 --nodashboard --lr=-1 --notes --sep -"
    call(lambda *words, **flags: received.append((words, flags)), typed.split())
    flags = {"dry_run": True, "target": "1,2", "set": ["a=1", "b=2"], "dashboard": False}
    assert received == [(("2020",), flags | {"lr": "-1", "notes": True, "sep": "-"})]


def test_dry_run_prints_the_plan_and_creates_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)  # Other tests' cluster may be up.
    assert run(["--model", "a", "--gpu", "64", "--dry_run"]) == 0
    printed = capsys.readouterr().out
    assert "12 trials" in printed and "dewp" in printed and "--gpu 64 asks for" in printed
    assert list(tmp_path.iterdir()) == []


def test_spaces_lists_hyperparameters(capsys):
    assert run(["spaces"]) == 0
    assert "--layers [64,64] | [128,128]" in capsys.readouterr().out


def test_status_json_is_strict_and_names_the_winner(capsys, tmp_path):
    (tmp_path / "results").mkdir()
    folder = make_folder(tmp_path / "results/one", trials=3)
    simulate(
        folder,
        lambda task, epoch: None if task.trial.number == 1 else task.trial.number + 1 / epoch,
    )
    assert run(["status", "--json"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [trial["state"] for trial in found["trials"]] == ["finished", "diverged", "pruned"]
    assert found["trials"][1]["history"] == [{"epoch": 1, "val_loss": None}]
    assert (found["state"], found["best"]["trial"], found["best"]["epoch"]) == ("finished", 0, 9)


@pytest.mark.slow
def test_predict_writes_over_nothing_but_predictions(capsys, tmp_path):
    weather = pd.read_csv(ROOT / "data/samples/weather.csv.gz", nrows=5)
    for name in ("new.csv", "train.csv", "val.csv", "other.csv"):
        weather.to_csv(name, index=False)
    for name, data in {"s": "train.csv", "t": "t/rows.csv"}.items():
        shutil.copytree(ROOT / "tests/releases/format3/table", name)
        spec = json.loads(Path(name, "spec.json").read_text())
        spec["data"] |= {"data": str(tmp_path / data), "val": {"val": str(tmp_path / "val.csv")}}
        Path(name, "spec.json").write_text(json.dumps(spec))
    shutil.copytree("s/best", "alone")
    shutil.copy("train.csv", "t/rows.csv")
    Path("own").mkdir()
    Path("own/tuneyard.json").write_text('{"format": 2, "kind": "plain"}')
    Path("own/table.csv").write_text("weights")
    Path("link.json").symlink_to("s/spec.json")
    Path("door").symlink_to("t/journal")
    Path("twin.csv").hardlink_to("train.csv")
    Path("spec.json").write_text('{"format": "of another program"}')

    def files():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    def predict(model, output):
        return run(["predict", model, "--data", "new.csv", "--output", output])

    before = files()
    refused = "s/spec.json s/best/encoder.json s/best/members.json t/best/../spec.json link.json "
    refused += "t/journal/000009.jsonl door/000001.jsonl alone/tuneyard.json own/table.csv "
    refused += "new.csv train.csv twin.csv val.csv t/rows.csv"
    pairs = [("s", name) for name in refused.split()] + [
        ("s/best", "val.csv"),
        ("alone", "val.csv"),
    ]
    for model, output in pairs:
        assert predict(model, output) == 2, output
        assert "--output" in capsys.readouterr().err
    assert run(["compare", "s", "t", "--output", "s/report.html"]) == 2
    assert files() == before

    allowed = ["s/predictions.csv", "s/best/predictions.json", "alone/out.csv", "code/out.csv"]
    Path("code").mkdir()
    for model, output in [("alone", name) for name in allowed * 2] + [("s", "other.csv")]:
        assert predict(model, output) == 0, output


@pytest.mark.slow
def test_predict_leaves_a_search_on_s3_alone(bucket, capsys):
    upload(ROOT / "tests/releases/format3/table", search := place(bucket) / "s", "spec.json")
    pd.read_csv(ROOT / "data/samples/weather.csv.gz", nrows=5).to_csv("new.csv")
    for name, status in {"spec.json": 2, "best/encoder.json": 2, "predictions.csv": 0}.items():
        assert (
            run(["predict", str(search), "--data=new.csv", f"--output={search / name}"]) == status
        )
        assert ("would change" in capsys.readouterr().err) == bool(status)


def test_users_text_is_printed_as_text():
    assert plain("[red]a\x1b[2J").plain == "[red]a\\x1b[2J"


@pytest.mark.slow
@pytest.mark.parametrize(
    "argv",
    [["--help"], ["status", "s"], ["a", "--gpus", "2"], ["spaces"], [str(WALK), "--dry_run"]],
)
def test_quick_answers_import_no_framework(argv, tmp_path):
    simulate(make_folder(tmp_path / "s", trials=1))
    traced = [sys.executable, "-X", "importtime", ROOT / "tune_main.py", *argv]
    done = subprocess.run(traced, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if "--gpus" in argv else 0), done.stderr[-2000:]
    assert "pydantic" in imported
    assert not imported & {"tensorflow", "keras", "torch", "transformers", "mlflow"}


@pytest.mark.parametrize("words", [["--help"], ["spaces"]])
def test_each_transformer_space_is_listed_with_its_own_default_model(words, capsys):
    assert run(words) == 0
    said = capsys.readouterr().out
    assert "all-MiniLM-L6-v2" in said and "SmolLM2" in said
