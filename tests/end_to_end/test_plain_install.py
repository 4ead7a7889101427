"""What works, and what is said, where no extra is installed."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.running import ROOT

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core import extras
from tuneyard.models.keras import backend

EXTRAS = ("text", "tensorflow", "ui", "sagemaker", "modelscope")
ADDED = {name for extra in EXTRAS for name in extras.requirements(extra)} - {*extras.requirements()}
MODULES = sorted(name.replace("-", "_") for name in ADDED)
PLAIN_USE = f"""
import sys
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in {MODULES} else find(name, *more)
from tuneyard import *
from tuneyard.cli.main import run

small = ["--stop", "1", "--trials", "1", "--debug", "--mlflow", "off"]
for command in (
    ["spaces"],
    ["auto", "--data", sys.argv[1], "--target", "band", "--family", "mlp", *small, "--output", "s"],
    ["predict", "s", "--data", sys.argv[1], "--output", "out.csv"],
    ["report", "s"],
    ["script", "echo loss={{x}}", "--x", "1", "--metric", "loss", *small[4:]],
):
    assert run(command) == 0, command

# Both were trained on TensorFlow, and the second imports it as it builds its model.
for name, status in {{"table": 0, "own_keras": 2}}.items():
    folder = "{ROOT}/tests/releases/format1/" + name
    assert run(["predict", folder, "--data", "sample:weather", "--output", "out.csv"]) == status
"""


@pytest.fixture
def plain(monkeypatch):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.slow
def test_tables_and_scripts_import_no_extras_package(shop_files):
    command = [sys.executable, "-c", PLAIN_USE, shop_files["val"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "could not" not in done.stdout + done.stderr, done.stderr
    assert "This model needs the tensorflow extra" in done.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("text", ["text"]),
        ("text", ["generate", "--data", "chats.jsonl"]),
        ("text", ["design", "rows.csv"]),
        ("text", ["uses_transformers.py"]),
        ("tensorflow", ["uses_tensorflow.py"]),
        ("tensorflow", [f"{ROOT}/tests/releases/format1/own_keras/code/gated.py"]),
        ("tensorflow", ["a", "--backend", "tensorflow"]),
        ("ui", ["ui"]),
        ("sagemaker", ["sagemaker", "a", "--role", "r", "--bucket", "b", "--dry_run"]),
    ],
)
def test_missing_extra_gets_one_line_and_nothing_is_created(extra, command, plain, capsys):
    for name in ("transformers", "tensorflow"):
        Path(f"uses_{name}.py").write_text(f"import {name}")
    assert run(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert shlex.split(line.partition("with: ")[2])[-2:] == ["-e", f"{ROOT}[{extra}]"]
    assert {path.suffix for path in Path().iterdir() if path.name != "__pycache__"} == {".py"}


@pytest.mark.slow
def test_form_names_the_extra_before_anything_is_pressed(plain):
    from tuneyard.app.offer import space_options
    from tuneyard.app.sources import search_hub

    assert "needs the text extra" in space_options("text").problems({"space": "text"})["space"]
    assert space_options("auto").problems({"space": "auto"}) == {}
    assert search_hub("models", "bert") is None


def test_trainer_search_names_its_extra_when_it_is_called(plain):
    search = tuneyard.hyperparameter_search
    with pytest.raises(tuneyard.InputError, match="needs the text extra"):
        search(None)


def test_library_outside_its_range_is_named_with_both_versions(monkeypatch):
    Path("transformers-4.40.0.dist-info").mkdir()
    Path("transformers-4.40.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 4.40.0")
    monkeypatch.syspath_prepend(Path.cwd())
    assert extras.lacking("text").startswith("transformers<6,>=5")
    assert ", not 4.40.0. Install it with: " in extras.lacking("text")
    assert extras.lacking("text", only=["torch"]) is None


def test_outdated_tensorflow_is_passed_over(monkeypatch):
    Path("tensorflow-2.15.0.dist-info").mkdir()
    Path("tensorflow-2.15.0.dist-info/METADATA").write_text("Name: tensorflow\nVersion: 2.15.0")
    monkeypatch.syspath_prepend(Path.cwd())
    assert backend.installed() == ["jax"]


@pytest.mark.parametrize("kept", [True, False])
def test_installed_copy_names_its_wheel_or_else_the_libraries(kept, plain, monkeypatch, tmp_path):
    about, wheel = tmp_path / "tuneyard-1.dist-info", tmp_path / "my tuneyard-1.whl"
    about.mkdir()
    needs = ["numpy", 'boto3>=1; extra == "sagemaker"', 'streamlit; extra == "ui"']
    (about / "METADATA").write_text("\nRequires-Dist: ".join(["Name: tuneyard", *needs]))
    (about / "direct_url.json").write_text(f'{{"url": "{wheel.as_uri()}"}}')
    if kept:
        wheel.touch()
    monkeypatch.setattr(extras, "PACKAGE", tmp_path / "tuneyard")
    assert [*extras.requirements()] == ["numpy"]
    typed = shlex.split(extras.lacking("sagemaker").partition("with: ")[2])
    assert typed[-1] == (f"{wheel}[sagemaker]" if kept else "boto3>=1")
