"""The Launch form, without a browser: what its settings mean, and what is wrong with them."""

from pathlib import Path

import pytest
from ray import tune

from tuneyard.app import settings
from tuneyard.app.offer import SpaceOptions, space_options
from tuneyard.app.processes import flag_at_fault
from tuneyard.cli.arguments import call
from tuneyard.cli.main import run
from tuneyard.core.declaring import as_typed
from tuneyard.core.domains import Choice, Range, is_number
from tuneyard.core.flags import ReadFlags
from tuneyard.data.names import rejoined
from tuneyard.errors import TELL_FLAG, InputError
from tuneyard.service.launches import error_in
from tuneyard.spec import hyperparameters
from tuneyard.spec.resolve import resolve
from tuneyard.spec.script import script_space
from tuneyard.spec.space import SearchSpace, find_space, space_names


def problems(**given):
    return space_options(given.setdefault("space", "table")).problems(given)


def test_the_command_line_reads_the_settings_back():
    given = {"data": "my files/a,b.csv", "target": "--help", "drop": "-x", "lr": "[1e-3,1e-2]"}
    form = {"space": "text", "on": "sagemaker", "spot": "true", **given, "more": "--keep '5'"}
    read = []
    call(lambda *words, **flags: read.extend([words, flags]), settings.arguments(form))
    assert read == [("sagemaker", "text"), {"spot": True, **given, "keep": "5"}]
    assert "--help" not in settings.arguments(form)


@pytest.mark.parametrize(
    ("given", "name", "words"),
    [
        ({"trials": "many"}, "trials", '--trials cannot be "many"'),
        ({"schedule": "ahsa"}, "schedule", 'Did you mean "asha"?'),
        ({"lr": "loguniform(1,0.1)"}, "lr", "empty range"),
        ({"batch_size": "0"}, "batch_size", "positive whole number"),
        ({"space": "a", "lr": "loguniform(1e-4,1e-2)"}, "lr", "A grid cannot cover"),
        ({"space": "text", "per_device_eval_batch_size": "0"}, "per_device_eval_batch_size", "0"),
        ({"output": "taken"}, "output", "is not empty"),
        ({"data": "~nobody-here/a.csv"}, "data", "home directory"),
        ({"space": "predict"}, "space", ".py file"),
        ({"space": "--resume=x.py"}, "space", ".py file"),
        ({"more": "--keep '5"}, "more", "No closing quotation"),
        ({"more": "--tuneyard_keep_alive"}, "more", "needs a terminal"),
        ({"more": "status"}, "more", "not a flag"),
        ({"more": "--keep 1 --output=elsewhere"}, "more", "box of its own"),
        ({"seed": "1", "more": "--seed 2"}, "more", "set above"),
        ({"time_budget": "1", "more": "--tuneyard-time-budget=2"}, "more", "set above"),
        ({"metric": "val_acuracy"}, "metric", 'Did you mean "val_accuracy"?'),
        ({"space": "script", "script": "sh a.sh | tee log"}, "script", "not run by a shell"),
        ({"space": "script", "script": "sh a.sh", "metric": "score"}, "mode", "lower or a higher"),
        ({"on": "sagemaker", "role": "r"}, "bucket", "Name the S3 bucket"),
        ({"on": "sagemaker", "bucket": "b", "instance_count": "0"}, "instance_count", "0"),
    ],
)
def test_a_mistake_is_laid_at_its_own_box(given, name, words):
    Path("taken").mkdir()
    Path("taken/file").touch()
    found = problems(**given)
    assert list(found) == [name] and words in found[name]


def test_a_conflict_with_the_spaces_own_flags_is_laid_at_the_one_box_that_causes_it():
    def offer(**flags):
        space = SearchSpace(len, {"x": tune.uniform(0, 1)}, plateau=3, **flags)
        return SpaceOptions(find_space(space))

    given = {"space": "table", "schedule": "pbt", "seed": "1", "cpu": "2"}
    assert list(offer().problems(given)) == ["schedule"]
    with pytest.raises(InputError, match="cannot use --plateau"):
        offer(schedule="pbt").problems({"space": "table"})


def test_checking_imports_no_space_file():
    Path("mine.py").write_text("open('ran', 'w')")
    assert problems(space="mine.py", trials="4") == {}
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("space", space_names())
def test_every_mode_starts_from_valid_values_and_survives_the_address(space):
    offered = space_options(space)
    for name, (domain, default) in offered.hyperparameters().items():
        suggested = settings.suggest(domain, default)
        for mode in ["Fixed", "Choices"] + ["Range"] * is_number(default):
            boxes = settings.Boxes(**vars(suggested) | {"mode": mode})
            flag = settings.as_flag(boxes)
            assert problems(space=space, schedule="random", **{name: flag}) == {}
            restored = settings.from_flag(flag, suggested, isinstance(default, list))
            assert restored.mode == mode
            assert settings.as_flag(restored) == flag


@pytest.mark.parametrize(
    ("name", "boxes", "domain"),
    [
        ("layers", settings.Boxes("Fixed", value="[8,8]"), Choice(values=[[8, 8]])),
        ("layers", settings.Boxes("Choices", choices="[8], [4, 4]"), Choice(values=[[8], [4, 4]])),
        (
            "batch_size",
            settings.Boxes("Range", low="8", high="64", whole=True),
            Range(low=8, high=64, integer=1),
        ),
    ],
)
def test_the_planner_takes_the_boxes_as_they_read(name, boxes, domain):
    table, flag = space_options("table"), settings.as_flag(boxes)
    assert hyperparameters.typed({name: flag}, table.params, table.family) == {name: domain}


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("hf_" + "a1" * 17, True),
        ("AKIA" + "A1" * 8, True),
        ("--keep 2 --hf_token abc", True),
        ("--aws-secret-access-key=abc", True),
        ("--mlflow postgresql://ann:pw@db/runs", True),
        ("x my-own-long-secret", True),
        ("--mlflow http://ann@host:5000 --max_tokens 5", False),
        ("data/hf_reviews.csv", False),
        ("--secret_key abc", True),
        ("--token-limit 5 --secret-size=3 --token {token}", False),
    ],
)
def test_a_secret_is_recognised_in_an_ordinary_box(value, secret):
    assert settings.holds_secret(value, ["my-own-long-secret"]) == secret


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("a --target tmep", "target"),
        ("a --features tmep", "features"),
        ("a --drop tmep", "drop"),
        ("a --metric f2", "metric"),
        ("a --constraint f2<=1", "constraint"),
        ("a --val odd.csv", "val"),
        ("a --test odd.csv", "test"),
        ("a --push me/it", "push"),
        ("a --register it --mlflow off", "register"),
        ("missing.py", ""),
    ],
)
def test_an_error_of_the_whole_plan_names_its_box(flags, name, monkeypatch, capsys):
    Path("odd.csv").write_text("temp,precip\n1,2\n")
    monkeypatch.setenv(TELL_FLAG, "The setting to mend: ")
    assert run([*flags.split(), "--dry_run"]) == 2
    output = capsys.readouterr().err
    assert flag_at_fault(output) == name and "setting to mend" not in error_in(output)


def test_the_boxes_stay_flags_whatever_a_users_file_calls_its_hyperparameters():
    form = {"space": "mine.py", "seed": "3", "output": "here", "more": "--seed2 4"}
    assert settings.arguments(form) == [
        "mine.py",
        "--tuneyard_seed",
        "3",
        "--output",
        "here",
        "--seed2",
        "4",
    ]
    assert problems(space="mine.py", register="it", backend="jax") == {}


def test_a_scripts_placeholders_and_the_flags_of_the_same_names_stay_apart():
    form = {"space": "script", "script": "sh a.sh {mode} {seed} {--top-k} {mlflow}", "seed": "3"}
    form |= {"{mode}": "[x,y]", "mode": "max", "top_k": "2", "{mlflow}": "no", "mlflow": "off"}
    read = {}
    call(lambda *_, **flags: read.update(flags), settings.arguments(form))
    space, rest = script_space(read | {"command": form["script"]})
    spec = resolve(find_space(space), rest).spec
    assert {name: one.values for name, one in spec.params.items()} == {
        "mode": ["x", "y"],
        "top_k": [2],
        "mlflow": ["no"],
    }
    assert (spec.mode, spec.seed, spec.mlflow) == ("max", 3, "off")


@pytest.mark.parametrize("names", [["Price, USD", "id"], ['5" disk', '3" disk', ""], ["a\nb"]])
def test_the_names_that_fill_a_box_are_read_back(names):
    assert ReadFlags(columns=as_typed(names)).columns == names


def test_code_that_a_link_would_run_is_named():
    form = {"space": "x.py", "val": "a=v.PKL.gz,b=w.csv", "more": "--trust-remote-code"}
    assert settings.code_it_runs(form) == ["x.py", "v.PKL.gz", "the pretrained model"]
    prefixed = {"space": "text", "more": "--tuneyard_trust_remote_code=true"}
    assert settings.code_it_runs(prefixed) == ["the pretrained model"]
    assert settings.code_it_runs({"space": "table", "data": "a.csv"}) == []


def test_pieces_that_are_columns_themselves_stay_apart():
    columns = ["Price", "USD", "Price, USD", "Tax, USD"]
    assert rejoined("Price,USD,Tax, USD", columns) == ["Price", "USD", "Tax, USD"]
    assert rejoined(as_typed(["Price, USD", "USD"]), columns) == ["Price, USD", "USD"]
