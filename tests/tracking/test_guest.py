"""Loading a model, and predicting with it, leaves the caller's process as it was."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.running import ROOT

pytestmark = pytest.mark.slow

RELEASES = ROOT / "tests/releases"
PRELUDE = """
import gc, logging, os, pickle, random, sys, warnings
import numpy as np, pandas as pd, tuneyard

def state():
    ours = ("KERAS_", "TF_CPP", "TF_ENABLE", "TF_FORCE", "XLA_", "HF_", "TOKENIZERS_")
    return {
        "variables": {name: os.environ[name] for name in os.environ if name.startswith(ours)},
        "path": list(sys.path),
        "generators": pickle.dumps((random.getstate(), np.random.get_state())),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }

def unchanged(before):
    assert not (changed := [name for name, now in state().items() if now != before[name]]), changed
"""


def python(program, *arguments):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "KERAS_", "XLA_"))}
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_lightgbms_own_estimators_work_after_trees(shop_files):
    program = """
if sys.argv[1] == "search":
    flags = dict(target="band", family="lightgbm", trials=1, stop=1, mlflow="off", debug=True)
    tuneyard.search("auto", data=sys.argv[2], output="s", **flags)
    assert gc.get_freeze_count() == 0
else:
    before = state()
    tuneyard.load("s").predict(pd.read_csv(sys.argv[2]))
    unchanged(before)
import lightgbm
lightgbm.LGBMClassifier(n_estimators=1, verbose=-1).fit(np.eye(4), [0, 1, 0, 1])
"""
    for step in ("search", "load"):
        python(program, step, shop_files["data"])


def test_rays_workers_still_import_frameworks_without_their_unused_parts(ray_cluster):
    import ray

    def hides():
        from tuneyard.core.process import importing

        with importing(without=["tabnanny"]):
            return "tabnanny" in sys.modules

    assert ray.get(ray.remote(hides).remote()) and not hides()


def test_a_text_model_leaves_torch_and_transformers_alone():
    program = """
import huggingface_hub.utils as hub, torch, transformers
from transformers import AutoModel, AutoTokenizer
hub.disable_progress_bars()
transformers.logging.set_verbosity_info()
before, seeds, threads = state(), torch.get_rng_state(), torch.get_num_threads()
tuneyard.load(sys.argv[1]).predict(pd.DataFrame({"text": ["good"]}))
unchanged(before)
assert torch.equal(seeds, torch.get_rng_state()) and threads == torch.get_num_threads()
assert hub.are_progress_bars_disabled() and transformers.logging.get_verbosity() == logging.INFO
"""
    python(program, RELEASES / "format2/text")


def test_models_whose_modules_share_names_with_each_other_and_the_callers_stay_apart():
    for factor in (1, 2):
        best = shutil.copytree(RELEASES / "format1/own_keras/best", Path(f"times{factor}"))
        manifest = json.loads((best / "tuneyard.json").read_text())
        (best / "code/parts").mkdir()
        (best / "code/parts/factor.py").write_text(f"FACTOR = {factor}")
        with (best / "code" / manifest["space_file"]).open("a") as file:
            file.write(LATE_IMPORT.replace("MODEL", manifest["model"].partition(":")[2]))
    Path("parts.py").write_text("MINE = True")
    program = """
import keras, parts, ray.tune, tensorflow as tf  # Ray adds to the path.
def draws():
    return float(tf.random.uniform(())), float(keras.random.uniform(()))
keras.utils.set_random_seed(5)
expected = [draws(), draws()]
keras.utils.set_random_seed(5)
assert draws() == expected[0]
before, rows = state(), pd.read_csv(sys.argv[2], nrows=5)
models = [tuneyard.load(folder) for folder in (sys.argv[1], "times1", "times2")]
plain, once, twice = (model.predict(rows).filter(like="prediction") for model in models)
assert plain.equals(once) and not plain.equals(twice)
unchanged(before)
assert draws() == expected[1]
assert sys.modules["parts"] is parts and sys.argv[3] not in sys.modules
"""
    stem = Path(manifest["space_file"]).stem
    python(program, RELEASES / "format1/own_keras", ROOT / "data/samples/weather.csv.gz", stem)
    assert not list(Path("times1").rglob("__pycache__"))


LATE_IMPORT = """
import keras

class Scaled(keras.Layer):
    def call(self, outputs):
        from parts.factor import FACTOR

        return FACTOR * outputs

def build(self, config, plain=MODEL.build):
    return keras.Sequential([plain(self, config), Scaled()])

MODEL.build = build
"""
