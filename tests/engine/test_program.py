"""Which files and lines count as the user's program."""

import runpy
from pathlib import Path

import pytest

from tuneyard.core.script import Script
from tuneyard.engine.pickling import pickled
from tuneyard.engine.program import GLOBALS, changed_files, copy_sources, script_sources

TUNER_SCRIPT = """
BASE, UNUSED = 2, 0
LAYERS = [BASE * 32, 16]
TRIALS = 4

def train(config):
    return [OPTIMIZER for _ in LAYERS], config.SPACE

if False:
    pass
else:
    OPTIMIZER = "adam"
    LAYERS[1] = 16
    SPACE = {"x": 1}
    search(train)
    LAYERS = ["the best"]
"""


def packed(text, name):
    (file := Path(f"{name}.py").resolve()).write_text(text)

    def search(train):
        pickled(train, by_value := [])
        copy_sources({}, by_value, Path(name))

    runpy.run_path(str(file), {"search": search}, "__main__")
    return Path(name)


@pytest.mark.parametrize(
    ("edit", "counts"),
    [
        (('"adam"', '"sgd"'), True),
        (("32, 16", "32, 8"), True),
        (("= 2, 0", "= 3, 0"), True),
        (('"adam"', "'adam'  # As before."), False),
        (("[1] = 16", "[1] = 8"), True),
        (("the best", "another"), False),
        (("TRIALS = 4", "TRIALS = 40"), False),
        (('{"x": 1}', '{"x": 2}'), False),
    ],
)
def test_what_a_scripts_function_reads_is_part_of_it(edit, counts):
    kept, now = packed(TUNER_SCRIPT, "kept"), packed(TUNER_SCRIPT.replace(*edit), "now")
    assert changed_files(now, kept, None) == [GLOBALS] * counts


@pytest.mark.parametrize(
    ("arguments", "source", "settings"),
    [
        ("--config a.json --data b.json --out=c.json", "", ["a.json"]),
        ("--cfg=a.json b.json args.json", "", ["a.json", "args.json"]),
        ("--config a.json --data data/a.json --save args.json", "", ["a.json"]),
        ("--data confusion.json", "add('--o', default='best_params.json')", []),
        ("", "add('--c', default='args.json'); add('--o', default='c.json')", ["args.json"]),
        ("", "@hydra.main(config_path='conf')", ["conf/db/pg.yaml", "conf/config.yaml"]),
        ("", "@hydra.main(config_path='.')", ["config.yaml"]),
        ("", "@hydra.main(config_path='.', config_name='top')", ["config.yaml", "top.yaml"]),
        ("--hyperparams a.json --param_file=b.json", "", ["a.json", "b.json"]),
        ("--config best_params.json --out_config a.json", "", ["best_params.json"]),
        ("--log_hyperparams a.json", "add('--output', type=str, default='args.json')", []),
        ("", "add('--config', type=str, default='top.yaml')", ["top.yaml"]),
        ("", "open('top.yaml'); load(config_path='conf')", []),
    ],
)
def test_scripts_settings_are_kept_but_not_its_data_or_results(arguments, source, settings):
    names = "a.json b.json c.json args.json confusion.json best_params.json data/a.json"
    for file in map(Path, f"{names} top.yaml config.yaml conf/config.yaml conf/db/pg.yaml".split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    Path("conf/.#config.yaml").symlink_to("an editor's lock")
    Path("train.py").write_text(source)
    kept = script_sources(Script(["python", "train.py", *arguments.split()], Path.cwd()))
    assert set(map(str, kept)) == {"train.py", *settings}
