"""`script`: any program as a trial."""

import json
import re
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.running import program, status

from tuneyard.cli.main import run

FLAGS = ["--metric", "loss", "--mlflow", "off", "--output", "s"]


def script(body, arguments="", *flags):
    Path("train.sh").write_text(body)
    return run(["script", f"sh train.sh {arguments}", *flags, *FLAGS, "--debug"])


def alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_values_are_arguments_and_lines_are_epochs(capsys):
    body = 'printf "%s|" "$@" >> seen; echo acc=0.5; echo loss=9 >&2; echo loss=2; echo loss=1'
    values = json.dumps(["a b; touch hacked", "$(touch hacked)"])
    assert script(body, "{text} n={epochs} {{as}}", "--text", values, "--epochs", "7") == 0
    assert Path("seen").read_text() == "a b; touch hacked|n=7|{as}|$(touch hacked)|n=7|{as}|"
    assert not Path("hacked").exists()
    history = [{"epoch": 1, "acc": 0.5, "loss": 2}, {"epoch": 2, "loss": 1}]
    assert [trial["history"] for trial in status("s")["trials"]] == [history] * 2
    assert "the running trials start again" in capsys.readouterr().out
    assert run(["logs", "s", "--trial", "1"]) == 0 and "loss=9" in capsys.readouterr().out


SHOW = 'echo "$*" >> seen; echo loss=1'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "flags", "seen"),
    [
        (
            "{--fast} {--clip}",
            ["--fast=[true,false]", "--clip=[1.0,None]"],
            "--fast --clip 1.0|--fast|--clip 1.0|",
        ),
        (
            "{--layer-sizes} {--shift}",
            ["--layer-sizes=[[8,4]]", "--shift=-1e-3"],
            "--layer-sizes 8 4 --shift=-1e-3",
        ),
        ("{trial} {tag} {lr}", ["--tag=1.10", "--lr=[1e-4,0.50]"], "0 1.10 1e-4|1 1.10 0.50"),
        ("{tag} {flag}", ["--tag=[1.1,1.10]", "--flag=True"], "1.1 True|1.10 True"),
        ("{width}", ["--width=quniform(16,32,16)", "--trials=2"], "32|16"),
        ("opt.lr={opt.lr} ${a.b} {{a.b}}", ["--opt.lr=0.1"], "opt.lr=0.1 ${a.b} {a.b}"),
        ("{trial} {config}", ["--trial=a", "--config=b.yaml"], "a b.yaml"),
    ],
)
def test_values_reach_the_program_as_they_were_typed(arguments, flags, seen):
    assert script(SHOW, arguments, *flags) == 0
    assert Path("seen").read_text().splitlines() == seen.split("|")


def test_values_are_shown_as_the_program_got_them(capsys):
    flags = ["--tag=[1.10,2.0]", "--clip=0.12345"]
    assert script('echo "loss=$1"', "{tag} {clip}", *flags) == 0
    printed = capsys.readouterr().out
    assert "tag: 1.10 | 2.0" in printed and "tag 1.10, clip 0.12345" in printed
    assert re.search(r"1 +finished +2.000 +2.0 ", printed)
    assert "tag 1.10" in Path("s/report.html").read_text()


def test_config_file_holds_the_settings_that_have_no_placeholder(capsys):
    body = 'cp "$1" "$2"; echo \'{"loss": 1, "note": "fine"}\''
    assert script(body, "{config} {trial_dir}", "--trails", "3") == 2
    assert "Did you mean --trials?" in capsys.readouterr().err
    assert script(body, "{config} {trial_dir}", "--opt.lr", "1e-2", "--set", "keep=a") == 0
    written = json.loads(Path("s/trials/trial_0/config.json").read_text())
    assert written == {"opt": {"lr": 0.01}, "keep": "a"}


def test_resume_from_another_folder_extends_the_grid(monkeypatch, tmp_path):
    assert script('echo loss=$1; echo $1 > "$2/model"', "{x} {checkpoint}", "--x", "[3,2]") == 0
    monkeypatch.chdir("s")
    assert run(["--resume", ".", "--x", "[3,2,1]", "--debug"]) == 0
    assert status(".")["best"]["config"] == {"x": 1} and Path("best/model").read_text() == "1\n"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("echo loss=1; echo no such column >&2; exit 3", "(?s)code 3.*no such column"),
        ("echo loss is 1", "printed no loss=NUMBER.*\nloss is 1"),
        ("echo loss=1,5; sleep 600", "not one number.*\nloss=1,5"),
        ("kill -9 $$", "ended by signal 9"),
    ],
)
def test_failure_shows_its_exit_code_and_last_lines(body, said):
    assert script(body) == 1
    assert re.search(said, status("s")["trials"][0]["error"])


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("sh train.sh {lr}", "give its values"),
        ("sh train.sh | tee log", "not run by a shell"),
        ("no-such-program", "no program"),
        ("sh 'open", "cannot be read"),
        ("", "needs a command"),
        ("sh train.sh a={--x}", "a word of its own"),
    ],
)
def test_bad_command_is_refused(command, said, capsys):
    assert run(["script", command, *FLAGS]) == 2
    assert said in capsys.readouterr().err and not Path("s").exists()


def test_pruned_trials_whole_process_group_ends():
    body = "sleep 600 & echo $! $$ >> pids; while :; do echo loss=$1; sleep 0.02; done"
    assert script(body, "{x}", "--x", "[1,2]", "--schedule", "asha", "--stop", "3") == 0
    assert [trial["state"] for trial in status("s")["trials"]] == ["finished", "pruned"]
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert len(pids) == 4 and not any(map(alive, pids))


@pytest.mark.slow
@pytest.mark.parametrize("label", ["", "epoch=$n"])
def test_killed_search_leaves_no_process_and_a_script_that_only_saves_doubles_no_epoch(label):
    Path("hold").touch()
    Path("train.sh").write_text(
        f"for n in 1 2 3 4; do sleep 0.3; echo $n > $1/n; echo {label} loss=$n; "
        "if [ $n = 2 -a -e hold ]; then sleep 600 & echo $! $$ > pids; wait; fi; done"
    )
    command = program(
        "script", "sh train.sh {checkpoint}", *FLAGS, "--checkpoint_freq=1", "--debug"
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (Path("pids").exists() and len(status("s")["trials"][0]["history"]) == 2):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    Path("hold").unlink()
    assert run(["--resume", "s", "--debug"]) == 0
    assert not any(map(alive, pids))
    assert [row["loss"] for row in status("s")["trials"][0]["history"]] == [1, 2, 3, 4]


@pytest.mark.slow
def test_checkpoint_saved_before_a_long_evaluation_is_that_epochs():
    body = "for n in 3 1 2; do sleep 0.2; echo $n > $1/n; sleep 1; echo loss=$n; done"
    assert script(body, "{checkpoint}") == 0 and Path("s/best/n").read_text() == "1\n"


@pytest.mark.slow
def test_on_ray_a_pruned_script_ends_while_another_still_runs(ray_cluster):
    Path("train.sh").write_text(
        "if [ $1 = 2 ]; then until grep -qs committed s/journal/*; do sleep 0.1; done\n"
        "echo $$ > pid; echo loss=2; sleep 600; fi\n"
        "echo loss=1; until [ -s pid ]; do sleep 0.1; done\n"
        "for n in $(seq 300); do kill -0 $(cat pid) || { echo loss=0; exit; }; sleep 0.1; done"
    )
    assert run(["script", "sh train.sh {x}", "--x", "[1,2]", "--schedule", "asha", *FLAGS]) == 0
    first, second = status("s")["trials"]
    assert second["state"] == "pruned" and [row["loss"] for row in first["history"]] == [1, 0]
