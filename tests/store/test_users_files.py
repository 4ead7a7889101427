"""A user's files in a search folder outlast exports, sweeps and the search's removal."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from support.simulation import make_folder, simulate, simulate_confirm

import tuneyard
from tuneyard.core.manifest import MANIFEST
from tuneyard.core.s3 import S3Path, place
from tuneyard.spec.search_spec import Code
from tuneyard.store import removal, storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.ledger import LISTS, TrialLedger
from tuneyard.store.writing import FolderStore

pytestmark = pytest.mark.usefixtures("no_flushing")

RELEASES = Path(__file__).parents[1] / "releases"


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request):
    home = request.getfixturevalue("bucket") if request.param == "s3" else Path.cwd()
    return make_folder(place(f"{home}/s"), trials=1, stop=2)


def put(where, files):
    for name, text in files.items():
        storage.make_folder((where / name).parent)
        (where / name).write_bytes(text.encode())
    return files


def read(where):
    names = (name for name in storage.contents(where) if not name.endswith("/"))
    return {name: (where / name).read_bytes().decode(errors="replace") for name in names}


def export(folder, files):
    with folder.new_best() as best:
        put(best, files | {MANIFEST: '{"kind": "function"}'})


def test_removal_leaves_exactly_the_users_files(folder):
    simulate(folder)
    export(folder, {"weights": "ours", "config.json": "ours", "sub/part": "ours"})
    saved = next(iter(folder.checkpoints.folder.iterdir())).name
    places = ["rows.csv", "data/val.csv", "mlflow.db", "mlartifacts/1/MLmodel", "logs/mine.log"]
    places += ["best/notes.txt", "best/sub/plot.png", "best/config.json", "code/mine.py"]
    places += ["journal/notes", "checkpoints/copy/w", f"checkpoints/{saved}/best/model.onnx"]
    theirs = put(folder.path, dict.fromkeys(places, "mine"))
    assert removal.remove_search(folder) == theirs.keys()
    assert read(folder.path) == theirs


def test_new_export_drops_the_old_files_and_keeps_the_users(folder):
    export(folder, dict.fromkeys(["weights", "members.json", "fold0/a", "fold1/a"], "old"))
    stay = put(folder.best, {"notes.txt": "mine", "fold0/plot.png": "mine"})
    moved = put(folder.best, {"members.json": "odd", "vocab": "mine", "sub": "mine", "w/x": "mine"})
    export(folder, new := dict.fromkeys(["weights", "vocab", "sub/a", "w"], "new"))

    found = read(folder.best)
    assert json.loads(found.pop(MANIFEST))["files"] == sorted(new)
    assert found == new | stay and not (folder.best / "fold1").exists()
    assert read(folder.path / "kept" / "best") == moved
    with folder.exported() as published:
        assert read(published).keys() == {MANIFEST, *new}

    put(folder.best, {"vocab": "again"})
    export(folder, new)
    assert read(folder.path / "kept" / "best") == moved
    assert read(folder.path / "kept-2") == {"best/vocab": "again"}


def test_export_that_is_killed_at_any_step_loses_nothing_and_is_not_taken_for_whole(
    folder, monkeypatch
):
    class Killed(BaseException):
        pass

    def dying(function):
        def step(*given, **named):
            if not next(steps, None):
                raise Killed
            return function(*given, **named)

        return step

    on_s3 = isinstance(folder.path, S3Path)
    hooks = [(S3Path, "write_bytes"), (S3Path, "remove")] if on_s3 else [(os, "replace")]
    for count in range(99):
        folder = SearchFolder(folder.path.parent / f"killed-{count}")
        export(folder, {"weights": "old", "stale": "old", "edited": "old"})
        put(folder.best, {"notes": "mine", "edited": "mine"})
        steps = iter([True] * count)
        with monkeypatch.context() as patch:
            for owner, name in [*hooks, (storage, "set_aside"), (storage, "remove")]:
                patch.setattr(owner, name, dying(getattr(owner, name)))
            try:
                export(folder, {"weights": "new", "half": "new"})
                break
            except Killed:
                pass
        if MANIFEST in (found := read(folder.best)):
            listed = json.loads(found[MANIFEST])["files"]
            assert len({found[name] for name in listed} - {"mine"}) == 1
        with folder.lock():
            export(folder, {"weights": "last"})
        assert read(folder.best).keys() == {MANIFEST, "weights", "notes"}
        assert read(folder.path / "kept") == {"best/edited": "mine"}
    assert 5 < count < 98


def test_confirmation_and_sweep_keep_a_users_files(folder):
    simulate(folder, reports=0)
    swept = next(iter(folder.checkpoints.folder.iterdir())).name
    inside = put(folder.path, {f"checkpoints/{swept}/{name}": "mine" for name in ("a", "last/b")})
    put(folder.best, {"notes": "mine"})
    simulate(folder)
    simulate_confirm(folder, seeds=2)
    assert read(folder.path / "kept") == inside and read(folder.best)["notes"] == "mine"


def test_copy_of_the_code_is_replaced_around_a_users_files():
    folder = make_folder(Path("s").absolute())
    for version in "12":
        put(Path(), {"space.py": version, f"old{version}.py": ""})
        folder.keep_files(folder.code, {Path(n): Path(n) for n in ("space.py", f"old{version}.py")})
        if version == "1":
            put(folder.code, {"space.py": "edited", "notes": "mine"})
    assert read(folder.code) == {"space.py": "2", "old2.py": "", "notes": "mine"}
    assert read(folder.path / "kept") == {"code/space.py": "edited"}


def test_all_of_the_exports_code_is_published(folder):
    export(folder, {"code/mine.py": ""})
    put(folder.best, {"code/arch.json": "", "code/__pycache__/mine.pyc": "", "notes": ""})
    with folder.exported() as published:
        assert read(published).keys() == {MANIFEST, "code/mine.py", "code/arch.json"}


def test_linked_best_is_not_written_through():
    export(folder := make_folder(Path("s").absolute()), {"weights": "old"})
    folder.best.symlink_to(folder.best.rename(Path("deployed").absolute()))
    before = read(Path("deployed"))
    export(folder, {"weights": "new"})
    assert read(Path("deployed")) == before and read(folder.best)["weights"] == "new"


SPACE = """
from pathlib import Path

from ray import tune
from tuneyard import SearchSpace

def train(config):
    if config["x"] != 2:
        Path("log").write_text("ours")
    if config["x"] == 3:
        Path("../trial_0/meanwhile").write_text("mine")
    if Path("../../../stop").exists():
        raise KeyboardInterrupt
    tune.report({"loss": config["x"]})

SPACE = SearchSpace(train, {"x": tune.grid_search([1, 2, 3])}, metric="loss", mlflow="off")
"""


@pytest.mark.parametrize("killed", [False, True])
def test_users_files_in_trials_folders_outlast_a_resume_a_copy_and_removal(monkeypatch, killed):
    Path("mine.py").write_text(SPACE)
    with monkeypatch.context() as patch:
        if killed:
            patch.setattr(TrialLedger, "end", lambda *given: None)
        tuneyard.search("mine.py", output="s", debug=True)
    assert not Path("s", LISTS, "trial_1.json").exists()
    places = ["trials/trial_0/notes", "trials/trial_2/sub/rows.csv"]
    places += [] if killed else ["trials/trial_1/notes"]
    theirs = put(Path("s"), dict.fromkeys(places, "mine")) | {"trials/trial_0/meanwhile": "mine"}
    for name in places:
        os.utime(Path("s", name), (0, 0))
    shutil.copytree("s", "copy", copy_function=shutil.copy)
    tuneyard.search(resume="s", x="1,2,3,4", debug=True)
    assert Path("s/trials/trial_3/log").exists()
    for folder in map(SearchFolder.find, ("s", "copy")):
        assert removal.remove_search(folder) == theirs.keys() and read(folder.path) == theirs


def test_users_file_is_not_set_aside_with_those_of_a_trial_that_starts_again():
    put(Path(), {"mine.py": SPACE.replace("== 3", "== 9"), "stop": ""})
    with pytest.raises(KeyboardInterrupt):
        tuneyard.search("mine.py", output="s", debug=True)
    Path("stop").unlink()
    put(Path("s"), {"trials/trial_0/notes": "mine"})
    folder = SearchFolder.find(tuneyard.search(resume="s", debug=True).folder)
    assert read(folder.interrupted) == {"trial_0-1/log": "ours"}
    assert removal.remove_search(folder) == {"kept/trials/trial_0/notes"}


def test_trials_folder_with_no_list_goes_by_time_and_keeps_its_verdict():
    folder = make_folder(Path("s").absolute(), trials=1)
    put(folder.path, {"trials/trial_0/plot.png": "", "interrupted/trial_0-1/log": ""})
    simulate(folder)
    storage.remove(folder.path / LISTS)
    theirs = put(folder.path, {"trials/trial_0/notes": ""})
    os.utime(folder.path / "trials/trial_0/notes", (time.time() + 0.01,) * 2)
    with folder.lock():
        simulate_confirm(folder, seeds=2)
        put(folder.path, {"callbacks/trial_0/events": ""})
    assert removal.remove_search(folder) == theirs.keys()


def test_repositorys_empty_folders_stay():
    simulate(folder := make_folder(Path("s").absolute(), trials=1))
    (folder.best / ".git/refs").mkdir(parents=True)
    assert removal.remove_search(folder) == {"best/.git/refs/"}


def test_fresh_copy_is_removed_whole_in_whatever_order_its_files_came():
    folder = make_folder(Path("s").absolute(), trials=1)
    put(folder.path, {"trials/trial_0/plot.png": ""})
    simulate(folder)
    storage.remove(folder.path / LISTS)
    for delay, top in enumerate(["journal", "trials", "checkpoints"], 2):
        for file in (folder.path / top).rglob("*"):
            os.utime(file, (time.time() + delay,) * 2)
    assert not removal.remove_search(folder) and not folder.path.exists()


def released(name):
    """A copy that was made an hour ago."""
    path = shutil.copytree(RELEASES / name, Path("s").absolute())
    for file in path.rglob("*"):
        os.utime(file, (time.time() - 3600,) * 2)
    return SearchFolder(path)


OLD = sorted(str(spec.parent.relative_to(RELEASES)) for spec in RELEASES.glob("*/*/spec.json"))


@pytest.mark.parametrize("name", OLD)
def test_released_folder_is_removed_whole(name):
    assert not removal.remove_search(released(name)) and not Path("s").exists()


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("format1/own_keras", "best/config.json best/vocab.txt best/code/plot.py code/run.sh"),
        ("format2/text", "best/encoder.json best/weights.npz code/analysis.py"),
        ("format2/tuner", "best/config.json best/model.keras code/analysis.py code/model.yaml"),
    ],
)
def test_fresh_copy_of_a_released_folder_claims_only_what_its_search_wrote(name, names):
    folder = SearchFolder(shutil.copytree(RELEASES / name, Path("s").absolute()))
    theirs = put(folder.path, dict.fromkeys(names.split(), "mine"))
    copy = shutil.copytree(folder.path, Path("copy").absolute(), copy_function=shutil.copy)
    assert removal.remove_search(SearchFolder(copy)) == theirs.keys()


def test_unlisted_copy_of_a_script_is_told_by_its_command():
    code = Code(trainable="s", kind="script", command=["sh", "/gone/run.sh"], folder="/gone")
    folder = make_folder(Path("s").absolute(), code=code)
    put(folder.code, {"run.sh": "python train.py", "train.py": "import net", "net.py": ""})
    put(folder.code, {"plot.py": "import net"})
    assert removal.remove_search(folder) == {"code/plot.py"}


def test_unlisted_copy_of_a_pickled_spaces_modules_is_told_by_their_originals():
    put(Path("project"), {"net.py": ""})
    code = Code(trainable="t", kind="function", folder=str(Path("project").absolute()))
    folder = make_folder(Path("s").absolute(), code=code)
    put(folder.code, {"net.py": "", "plot.py": ""})
    assert removal.remove_search(folder) == {"code/plot.py"}


def test_unlisted_weights_that_a_released_search_began_from_are_its_own():
    folder = released("format1/table")
    shutil.copytree(folder.checkpoints.folder / "t0-e3/best", folder.start)
    assert not removal.remove_search(folder)


def test_released_checkpoint_that_a_killed_trial_wrote_after_the_journals_end_is_its_own():
    folder = released("format1/plain")
    saved = folder.checkpoints.folder
    shutil.copytree(saved / "t1-e2", saved / "t1-e3", copy_function=shutil.copy)
    assert not removal.remove_search(folder)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("format1/text", "config.json"),
        ("format2/auto", "members.json"),
        ("format2/tuner", "position"),
    ],
)
def test_released_export_is_told_from_a_users_files(name, own):
    folder = released(name)
    before = read(folder.best).keys()
    theirs = put(folder.best, {"rows.csv": "mine", "scores.json": "mine", own: "mine"})
    assert removal.foreign(folder) == {f"best/{one}" for one in theirs}
    with folder.exported() as published:
        assert read(published).keys() == before

    FolderStore(folder).close()
    shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)
    export(folder, {"weights": "new"})
    assert read(folder.best).keys() == {MANIFEST, "weights", "rows.csv", "scores.json"}
    assert read(folder.path / "kept") == {f"best/{own}": "mine"}
