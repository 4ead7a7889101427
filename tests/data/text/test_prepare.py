import base64
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.data.text.examples import read_examples
from tuneyard.data.text.prepare import prepare_text
from tuneyard.data.text.pretrained import length_limit
from tuneyard.data.text.task import Task, TextData
from tuneyard.errors import InputError

pytestmark = pytest.mark.slow

prepare_tokens = partial(prepare_text, tags=True)


@pytest.fixture
def prepare(tiny_model, tmp_path_factory):
    def run(data=None, how=prepare_text, **flags):
        folder = tmp_path_factory.mktemp("prepared")
        flags = {"data": data and str(data), "model_name_or_path": str(tiny_model)} | flags
        return how(TextFlags(**flags), 0, folder), folder

    return run


def trivial_scores(folder):
    from tuneyard.models.transformer.baselines import trivial

    data = TextData.read(folder)
    model = trivial(data)
    val = np.concatenate([model(part) for part in data.val.values()])
    return data.scorer("val_loss").all_scores(val, data.test and model(data.test))


def test_the_sample_is_split_and_has_a_trivial_baseline(prepare):
    prepared, folder = prepare("sample:sentiment")
    assert prepared.rows == {"train_rows": 2400, "val_rows": 300, "test_rows": 300}
    assert 'Predicts "label" from "text" (guessed' in "\n".join(prepared.summary)
    trivial = trivial_scores(folder)
    assert trivial["val"]["val_accuracy"] == pytest.approx(0.5, abs=0.01)
    assert trivial["test"]["loss"] == pytest.approx(0.693, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"label": "year", "class_weight": "balanced"}, 'needs classes, and "year" is a number'),
        ({"labels": "sad,happy,calm", "threshold": "best"}, "needs two classes.*has 3 classes"),
        ({"choices": {"max_length": [8, 99]}}, "--max_length 99 is more than"),
        ({"choices": {"max_length": [0]}}, '--max_length cannot be "0"'),
    ],
)
def test_flags_that_do_not_fit_are_refused(prepare, reviews_csv, flags, said):
    with pytest.raises(InputError, match=said):
        prepare(reviews_csv, **flags)


def test_truncated_and_unusable_rows_are_counted(prepare, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + "good,a\nbad,b\n" * 9 + "so " * 31 + ",a\n ,b\nfine,\n")
    prepared, _ = prepare(path)
    assert sum(prepared.rows.values()) == 19
    warnings = "\n".join(prepared.warnings)
    assert "1 of 19 rows are longer than 32 tokens" in warnings
    assert "line 21 has no text" in warnings and "line 22 has no label" in warnings


def test_validation_sets_may_name_their_columns_differently(prepare, reviews_csv, tmp_path):
    other = tmp_path / "other.csv"
    pd.read_csv(reviews_csv)[:30].rename(columns={"text": "t", "label": "y"}).to_csv(other)
    sets = {"en": str(other), "de": str(other)}
    prepared, folder = prepare(reviews_csv, val=sets, val_first_sequence="t", val_label="y")
    assert prepared.rows == {"train_rows": 200, "val_rows": 60, "test_rows": 0}
    assert {"val_accuracy", "val_accuracy/en", "val_accuracy/de"} <= set(prepared.metrics)
    assert list(trivial_scores(folder)) == ["val"]


def test_held_out_texts_that_repeat_training_are_counted(prepare, reviews_csv):
    [warning] = prepare(reviews_csv, val={"val": str(reviews_csv)})[0].warnings
    assert warning.startswith("200 of the 200 validation and test rows repeat a training text")


def test_a_class_that_a_validation_set_lacks_is_named(prepare, reviews_csv):
    pd.DataFrame({"text": ["a", "b"], "label": ["sad", "happy"]}).to_csv("en.csv")
    pd.DataFrame({"text": ["c", "d"], "label": "sad"}).to_csv("de.csv")
    [warning] = prepare(reviews_csv, val={"en": "en.csv", "de": "de.csv"})[0].warnings
    assert warning.startswith("No validation row of de has") and warning.endswith(": happy.")


def test_tokens_are_cached_by_content(prepare, reviews_csv, tmp_path, monkeypatch):
    first, _ = prepare(reviews_csv)
    copy = shutil.copy(reviews_csv, tmp_path / "copy.csv")

    def tokenise_again(*arguments):
        raise LookupError

    monkeypatch.setattr("tuneyard.data.text.tokenise.encode_texts", tokenise_again)
    assert prepare(copy)[0].fingerprint == first.fingerprint
    copy.write_text(copy.read_text().replace("happy", "glad"))
    assert prepare(copy)[0].fingerprint != first.fingerprint
    with pytest.raises(LookupError):
        prepare(copy, max_length=9)
    copy.write_text(copy.read_text().replace("film", "food", 1))
    with pytest.raises(LookupError):
        prepare(copy)


def test_long_sentences_are_windowed_with_one_mark_per_word(prepare, names_conll):
    prepared, folder = prepare(names_conll, prepare_tokens, max_length=6)
    train = TextData.read(folder).train
    assert train.sequences.lengths.max() == 6 and len(train.sequences) > prepared.rows["train_rows"]
    assert train.sequences.answered.sum() == len(train.answers)


@pytest.mark.parametrize(("length", "message"), [(33, "at most 32"), (2, "at least 3")])
def test_max_length_must_suit_the_model(prepare, reviews_csv, length, message):
    with pytest.raises(InputError, match=message):
        prepare(reviews_csv, max_length=length)


@pytest.mark.parametrize(
    ("model_type", "positions", "pad", "limit"),
    [("roberta", 34, 3, 30), ("xlm-roberta", 40, 0, 39), ("mpnet", 34, 1, 32), ("bert", 40, 3, 40)],
)
def test_the_length_limit_is_the_most_that_the_model_takes(model_type, positions, pad, limit):
    import torch
    from transformers import AutoConfig, AutoModel

    sizes = {"vocab_size": 9, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 4}
    config = AutoConfig.for_model(
        model_type, max_position_embeddings=positions, pad_token_id=pad, **sizes
    )
    assert length_limit(config, SimpleNamespace(pad_token_id=pad, model_max_length=1e30)) == limit
    model = AutoModel.from_config(config)
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def write_sentencepiece(folder, texts):
    import sentencepiece

    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=40, minloglevel=2
        )
    return "XLMRobertaTokenizer"


def write_tiktoken(folder, texts):
    pieces = [bytes([byte]) for byte in range(256)] + [b"go", b"od", b"good"]
    ranks = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (folder / "tokenizer.model").write_text("\n".join(ranks))
    return "PreTrainedTokenizerFast"


@pytest.mark.parametrize("write", [write_sentencepiece, write_tiktoken])
def test_a_tokenizer_with_no_tokenizer_json_loads(
    prepare, reviews_csv, tmp_path, monkeypatch, write
):
    from transformers import AutoTokenizer

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    name = write(tmp_path, pd.read_csv(reviews_csv)["text"])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    _, folder = prepare(reviews_csv, preprocessor=str(tmp_path))
    saved = AutoTokenizer.from_pretrained(folder / "tokenizer")
    assert saved.decode(saved("good film")["input_ids"], skip_special_tokens=True) == "good film"


def test_a_model_without_a_tokenizer_takes_one_from_preprocessor(
    prepare, reviews_csv, tiny_model, tmp_path
):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_model / name, tmp_path)
    with pytest.raises(InputError, match="--preprocessor"):
        prepare(reviews_csv, model_name_or_path=str(tmp_path))
    _, folder = prepare(reviews_csv, model_name_or_path=str(tmp_path), preprocessor=str(tiny_model))
    assert Task.read(folder).max_length == 32


def test_a_models_own_code_is_not_run_unasked(prepare, reviews_csv, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(own))
    (model / "own.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match="add --trust_remote_code"):
        prepare(reviews_csv, model_name_or_path=str(model))


@pytest.fixture
def local_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def test_a_datasets_folder_brings_its_splits_and_tag_names(prepare, local_datasets, tmp_path):
    datasets = local_datasets
    names = ["O", "B-PER", "B-LOC"]
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        ner_tags=datasets.List(datasets.ClassLabel(names=names)),
    )

    def split(count, tags):
        rows = {"tokens": [["anna", "in", "oslo"]] * count, "ner_tags": [tags] * count}
        return datasets.Dataset.from_dict(rows, features)

    splits = {"train": split(6, [1, 0, 2]), "validation": split(2, [1, 0, 2])}
    datasets.DatasetDict(splits | {"test": split(3, [-1] * 3)}).save_to_disk(tmp_path / "saved")
    prepared, folder = prepare(tmp_path / "saved", prepare_tokens)
    assert prepared.rows == {"train_rows": 6, "val_rows": 2, "test_rows": 0}
    assert Task.read(folder).labels == names
    assert "saved (test) has no labels, so it is not used." in prepared.warnings


def test_each_parquet_file_brings_its_class_names(local_datasets):
    def write(file, names, numbers):
        rows = local_datasets.Dataset.from_dict({"text": ["a b"] * len(numbers), "label": numbers})
        rows.cast_column("label", local_datasets.ClassLabel(names=names)).to_parquet(file)

    write("a.parquet", ["spam", "ham"], [1, -1, 0])
    write("b.parquet", ["ham", "spam"], [1, 0])
    examples = read_examples(TextFlags(data="a.parquet", val={"val": "b.parquet"}), tags=False)
    assert examples.labels == ["spam", "ham"]
    assert [rows.labels() for rows in examples.sources.stems().values()] == [
        ["ham", "spam"],
        ["spam", "ham"],
    ]


def test_a_folder_of_csv_files_is_read_as_each_file_would_be(local_datasets, tmp_path):
    (folder := tmp_path / "mails").mkdir()
    files = {"train-1": "très bien|007\nNA|010\n", "train-2": "bof|tbd\nnul|010\n"}
    for name, rows in (files | {"test": "déjà vu|007\nmal|010\n"}).items():
        (folder / f"{name}.csv").write_text(rows, "cp850")
    flags = {"columns": "text,label", "sep": "|", "encoding": "cp850", "na_values": "tbd"}
    train, test = (
        read_examples(TextFlags(data="mails", **flags), tags=False).sources.stems().values()
    )
    assert (train.inputs(), train.labels()) == ([["très bien", "NA", "nul"]], ["007", "010", "010"])
    assert test.inputs() == [["déjà vu", "mal"]]

    (folder / "train-1.csv").write_text("text,label\nso good,a\n")
    (folder / "train-2.csv").write_text("body,label\nso bad,b\n")
    with pytest.raises(InputError, match="train-2.csv has other columns than train-1.csv"):
        read_examples(TextFlags(data="mails"), tags=False)


@pytest.fixture
def repository(reviews_csv, tmp_path, local_datasets):
    """A data set with two subsets, laid out as on a hub."""
    folder, frame = tmp_path / "repository", pd.read_csv(reviews_csv)
    folder.mkdir()
    frame[:40].to_json(folder / "small.jsonl", orient="records", lines=True)
    frame.to_json(folder / "large.jsonl", orient="records", lines=True)
    subsets = [
        f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("small", "large")
    ]
    (folder / "README.md").write_text(f"---\nconfigs:\n{''.join(subsets)}---\n")
    return folder


def test_the_hugging_face_loader_picks_the_subset(prepare, repository):
    prepared, _ = prepare(dataset_name=str(repository), subset_name="small")
    assert sum(prepared.rows.values()) == 40
    with pytest.raises(InputError, match="small.*--subset_name"):
        prepare(dataset_name=str(repository), subset_name="tiny")
    with pytest.raises(InputError, match="--sep has no effect"):
        prepare(dataset_name=str(repository), subset_name="small", sep=";")


def test_the_modelscope_loader_downloads_the_subset(prepare, repository, tmp_path, monkeypatch):
    pytest.importorskip("modelscope_hub")

    class ModelScope(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlparse(self.path)
            status, body = 404, b"{}"
            if url.path == "/api/v1/datasets/me/reviews/repo/tree":
                files = [
                    {"Path": path.name, "Type": "blob", "Size": path.stat().st_size}
                    for path in repository.iterdir()
                ]
                status, body = 200, json.dumps({"Code": 200, "Data": {"Files": files}}).encode()
            elif url.path == "/api/v1/datasets/me/reviews/repo":
                status, body = 200, (repository / parse_qs(url.query)["FilePath"][0]).read_bytes()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ModelScope) as server:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))
        monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "modelscope-home"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            prepared, _ = prepare(dataset_name="me/reviews", subset_name="large", hub="modelscope")
            with pytest.raises(InputError, match='"me/absent" from ModelScope'):
                prepare(dataset_name="me/absent", hub="modelscope")
        finally:
            server.shutdown()
    assert sum(prepared.rows.values()) == 200


def test_auto_keeps_copies_and_an_authors_texts_on_one_side(prepare, tmp_path):
    """Each author has words of their own, and one label, drawn at random."""
    random = np.random.default_rng(0)
    labels, authors = random.choice(["a", "b"], 60), np.arange(60).repeat(5)
    texts = [f"w{author} v{author} t{row}" for row, author in enumerate(authors)]
    rows = pd.DataFrame({"text": texts, "label": labels[authors], "by": authors})
    rows.to_csv(file := tmp_path / "authors.csv", index=False)
    prepared, folder = prepare(file)
    assert 'by group of "by"' in prepared.summary[0] and "flatters" in prepared.warnings[0]
    parts = TextData.read(folder)
    train, test = (
        {text.split()[0] for text in one.inputs()[0]} for one in (parts.train, parts.test)
    )
    assert len(test) == 6 and not train & test

    pd.concat([rows, rows.assign(text=rows.text.str.upper())]).drop(columns="by").to_csv(
        file, index=False
    )
    parts = TextData.read(prepare(file)[1])
    assert (
        len(set(map(str.lower, parts.test.inputs()[0])))
        == len(parts.test.answers.array("units")) / 2
        == 30
    )


@pytest.mark.parametrize("flag", ["first_sequence", "second_sequence", "label"])
def test_an_unknown_column_is_laid_at_its_flag(prepare, reviews_csv, flag):
    with pytest.raises(InputError, match='no column "nope"') as refusal:
        prepare(reviews_csv, **{"first_sequence": "text", flag: "nope"})
    assert refusal.value.flag == flag
