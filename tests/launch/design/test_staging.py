import shutil
from pathlib import Path

import pandas as pd
import pytest

from tuneyard.core.s3 import place
from tuneyard.data.text import tokenise
from tuneyard.errors import InputError
from tuneyard.launch.design.run import run_design

pytestmark = pytest.mark.slow

DATASETS = Path("results/plan/datasets")


def stage(file, **flags):
    run_design(file, {"stage_only": True} | flags)


def load(folder):
    import datasets

    return datasets.load_from_disk(str(DATASETS / folder))


def files():
    return {path: path.stat().st_mtime_ns for path in DATASETS.rglob("*")}


@pytest.fixture
def tokenised(tmp_path, monkeypatch):
    """How many rows each call of the tokenizer got. No cache hides a call."""
    calls, encode = [], tokenise.encode_texts

    def counting(tokenizer, columns, max_length):
        calls.extend([len(columns[0])] if columns[0] else [])
        return encode(tokenizer, columns, max_length)

    monkeypatch.setattr(tokenise, "encode_texts", counting)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return calls


def test_each_size_is_split_and_tokenised_once(table, tokenised, tiny_model, reviews_csv):
    from transformers import AutoTokenizer

    file = table({}, {"dataset_size": 150}, {"num_nodes": 2}, {"dataset_size": 150, "epochs": 2})
    stage(file)
    assert tokenised == [20, 54, 6, 135, 15]
    assert not Path("results/plan/searches").exists()

    tokenizer, source = AutoTokenizer.from_pretrained(tiny_model), pd.read_csv(reviews_csv)
    parts = {name: load(f"reviews/{name}") for name in ("150/train", "150/val", "test")}
    for part in parts.values():
        assert part["input_ids"][:] == tokenizer(part["text"][:])["input_ids"]
        names = part.features["labels"].int2str(part["labels"][:])
        assert set(zip(part["text"], names, strict=True)) <= set(
            zip(source.text, source.label, strict=True)
        )

    before = files()
    shutil.rmtree("cache")
    stage(file)
    assert files() == before and len(tokenised) == 5


def test_sizes_are_nested_and_apart_from_test_rows_that_no_size_changes(table, reviews_csv):
    frame = pd.read_csv(reviews_csv)
    frame.assign(text=frame.text + " " + frame.index.astype(str)).to_csv("own.csv", index=False)

    def texts(*folders):
        return {text for folder in folders for text in load(folder)["text"]}

    own = {"dataset_name": "own.csv"}
    stage(table(own, own | {"dataset_size": 180}))
    small, large = (texts(f"own/{size}/train", f"own/{size}/val") for size in (60, 180))
    test, train = texts("own/test"), texts("own/60/train")
    assert len(small) == 60 and small < large and len(large | test) == 200

    shutil.rmtree("results")
    stage(table(own), seed="324")
    assert (texts("own/test"), texts("own/60/train")) == (test, train)
    shutil.rmtree("results")
    stage(table(own), seed="1")
    assert texts("own/60/train") != train


def test_data_flags_apply_to_every_row(table, reviews_csv):
    pd.read_csv(reviews_csv).head(30).to_csv("held.csv", index=False)
    columns = {"first_sequence": "text", "second_sequence": "reply", "label": "year"}
    stage(table({"dataset_size": 200}), test="held.csv", **columns)
    test = load("reviews/test")
    assert test["labels"][:] == pd.read_csv("held.csv").year.tolist()
    assert set(test["token_type_ids"][0]) == {0, 1} and len(load("reviews/200/train")) == 180


def test_a_data_set_brings_its_own_test_rows(table, reviews_csv):
    import datasets

    rows = datasets.Dataset.from_pandas(pd.read_csv(reviews_csv)[["text", "label"]])
    splits = {"train": rows.select(range(150)), "validation": rows.select(range(150, 200))}
    datasets.DatasetDict(splits).save_to_disk("glue")
    stage(table({"dataset_name": "glue"}))
    assert load("glue/test")["text"][:] == splits["validation"]["text"][:]


def test_models_share_staged_tokens_only_if_they_share_a_tokenizer(
    table, tokenised, tiny_model, tiny_decoder
):
    sibling = shutil.copytree(tiny_model, Path("sibling"))
    (sibling / "config.json").write_text((sibling / "config.json").read_text() + "\n")
    rows = [{}, {"automodel_name": "sibling"}, {"automodel_name": tiny_decoder}]
    stage(table(*rows))
    other = f"reviews-{tiny_decoder.name}"
    assert {path.name for path in DATASETS.iterdir()} == {"reviews", other}
    assert tokenised == [20, 54, 6] * 2
    bert, gpt = load("reviews/60/train"), load(f"{other}/60/train")
    assert bert["text"][:] == gpt["text"][:] and bert["input_ids"][:] != gpt["input_ids"][:]

    before = files()
    stage(table(*reversed(rows)))
    assert files() == before


def test_changed_data_is_staged_beside_the_old(plan, table, reviews_csv, capsys):
    own = {"dataset_name": shutil.copy(reviews_csv, "own.csv")}
    stage(table(own))
    before, (old,) = files(), plan(own)[1].runs
    pd.read_csv("own.csv").replace("happy", "glad").to_csv("own.csv", index=False)
    stage(table(own))
    (new,) = plan(own)[1].runs
    assert "datasets/own is for other rows" in capsys.readouterr().out
    assert before.items() <= files().items() and new.folder.path != old.folder.path
    assert load(f"{new.test.folder.parent.name}/test").features["labels"].names == ["glad", "sad"]


def test_a_bucket_keeps_what_is_not_ours_and_a_torn_upload_is_made_again(table, plan, bucket):
    theirs = place(bucket) / "datasets" / "reviews" / "test" / "theirs.txt"
    theirs.write_bytes(b"mine")
    row = {"s3_bucket": bucket.removeprefix("s3://")}
    stage(table(row))
    (run,) = plan(row)[1].runs
    assert theirs.read_bytes() == b"mine" and not DATASETS.exists()
    assert str(run.folder.path).startswith(f"{bucket}/plan/searches/")

    (run.training.folder / "tuneyard.json").remove()
    assert not run.training.is_staged()
    stage(table(row))
    assert run.training.is_staged()


@pytest.mark.parametrize(
    ("column", "cell", "said"),
    [
        ("dataset_size", 181, "more than the 180 rows"),
        ("dataset_size", 2, "too few"),
        ("dataset_name", "absent.csv", "There is no file"),
        ("automodel_name", "./absent", "is not a folder"),
        ("s3_bucket", "absent-bucket", "There is no bucket"),
        ("num_nodes", 2, "needs .*(cluster|2 nodes)"),
    ],
)
def test_a_bad_last_row_is_refused_before_anything_is_staged(table, bucket, column, cell, said):
    good = {"s3_bucket": bucket}
    with pytest.raises(InputError, match=f'^Row 2 .* column "{column}": .*{said}'):
        run_design(table(good, good | {column: cell}), {})
    assert place(bucket).listing() == [] and not Path("results").exists()


def test_a_dry_run_shows_the_global_batch_and_creates_nothing(table, capsys):
    run_design(table({"num_nodes": 3}), {"dry_run": True, "stage_only": True, "gpu": "2"})
    lines = capsys.readouterr().out.splitlines()
    assert "global batch" in lines[-4] and lines[-2].split()[-2:] == ["8", "48"]
    assert not Path("results").exists()


def test_a_folder_with_other_files_is_not_used(table):
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        stage(table(), output="mine")
