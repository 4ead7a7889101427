import shutil

import numpy as np
import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.core.s3 import S3Error
from tuneyard.data.text.prepare import prepare_text
from tuneyard.data.text.staged import read_pool, write_staged
from tuneyard.data.text.task import Task, TextData
from tuneyard.data.text.tokenise import request_for, tokenizer_for, tokenizer_identity
from tuneyard.errors import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def stage(reviews_csv, tiny_model, tmp_path):
    def run(**flags):
        flags = TextFlags(data=str(reviews_csv), model_name_or_path=str(tiny_model), **flags)
        pool, request = read_pool(flags, 0), request_for(flags, tags=False)
        facts = tokenizer_for(request, len(pool.test.columns.inputs))[1]
        identity = {"rows": pool.identity, "tokenizer": tokenizer_identity(request, facts)}
        for name, parts in {"test": {"test": pool.test}, "100": pool.draw(100)}.items():
            write_staged(tmp_path / "reviews" / name, pool.examples, parts, request, identity)
        return pool

    return run


@pytest.fixture
def prepare(tiny_model, tmp_path_factory):
    def run(**flags):
        folder = tmp_path_factory.mktemp("prepared")
        flags = {"data": "reviews/100", "model_name_or_path": str(tiny_model)} | flags
        return prepare_text(TextFlags(**flags), 0, folder), folder

    return run


@pytest.mark.parametrize("label", ["label", "year"])
def test_staged_rows_prepare_like_the_same_rows_in_files(stage, prepare, label, monkeypatch):
    monkeypatch.setattr("tuneyard.data.text.staged._CHUNK_ROWS", 7)
    columns = {"first_sequence": "text", "second_sequence": "reply", "label": label}
    pool = stage(**columns, max_length=12)
    for name, rows in (pool.draw(100) | {"test": pool.test}).items():
        rows.table.frame.to_csv(f"{name}.csv", index=False)
    files = {"data": "train.csv", "val": {"val": "val.csv"}, "test": "test.csv"}
    (staged, ours), (plain, theirs) = (prepare(**f, max_length=12) for f in ({}, files | columns))
    assert (staged.fingerprint, staged.warnings) == (plain.fingerprint, plain.warnings)
    assert Task.read(ours) == Task.read(theirs)
    assert len(arrays := list(theirs.glob("*.npz"))) == 6
    for file in arrays:
        np.testing.assert_equal(dict(np.load(ours / file.name)), dict(np.load(file)))


def test_the_tokens_are_the_staged_ones_and_not_made_again(stage, prepare):
    import datasets

    stage()
    rows = datasets.load_from_disk("reviews/100/train", keep_in_memory=True)
    rows.map(lambda row: {"input_ids": [7] * len(row["input_ids"])}).save_to_disk("marked")
    shutil.rmtree("reviews/100/train")
    shutil.move("marked", "reviews/100/train")
    assert set(TextData.read(prepare()[1]).train.sequences.ids) == {7}


def test_another_tokenizer_never_gets_the_staged_tokens(stage, prepare, tiny_decoder):
    from transformers import AutoTokenizer

    texts = stage().draw(100)["train"].inputs()[0]
    prepared, folder = prepare(model_name_or_path=str(tiny_decoder))
    expected = AutoTokenizer.from_pretrained(tiny_decoder)(texts)["input_ids"]
    assert TextData.read(folder).train.sequences.ids.tolist() == sum(expected, [])
    assert "for another tokenizer" in prepared.warnings[-1]


@pytest.mark.parametrize(
    ("lost", "flags", "said"),
    [
        (None, {"dataset_size": 50}, "Leave out --dataset_size"),
        ("reviews/test", {}, "Stage them again"),
        ("reviews/100/val", {}, "is damaged"),
    ],
)
def test_refusals(stage, prepare, lost, flags, said):
    stage()
    if lost:
        shutil.rmtree(lost)
    with pytest.raises(InputError, match=said):
        prepare(**flags)


def test_s3_being_out_of_reach_is_not_taken_for_damage(stage, prepare, monkeypatch):
    def unreachable(*arguments):
        raise S3Error("S3 does not answer.")

    stage()
    monkeypatch.setattr("tuneyard.data.text.staged._read_part", unreachable)
    with pytest.raises(InputError, match=r"^S3 does not answer\.$"):
        prepare()
