"""Training and exporting models that write, beside TRL's and transformers' own results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tuneyard
from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import GenerateFlags
from tuneyard.data.text.prepare import prepare_text
from tuneyard.errors import InputError, TuneyardError
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow

CONFIG = {"lr": 0.02, "lora": 4}
SEARCH = {"trials": 1, "debug": True, "mlflow": "off", "precision": "fp32", "output": "s"}


@pytest.fixture
def files(answers_jsonl, chats_jsonl):
    return {"prompts": answers_jsonl, "chats": chats_jsonl}


@pytest.fixture
def make_writer(tiny_writers, files, tmp_path_factory):
    """A trainer that validates on all the rows that it trains on."""
    from tuneyard.models.transformer.writing.trainer import WritingTrainer

    def make(model="chat", rows="prompts", evaluations=1, **flags):
        data, folder = str(files[rows]), tmp_path_factory.mktemp("prepared")
        given = {"data": data, "val": {"val": data}, "precision": "fp32"} | flags
        prepare_text(GenerateFlags(model_name_or_path=str(tiny_writers[model]), **given), 0, folder)
        return WritingTrainer(WorkerContext(folder, evaluations=evaluations))

    return make


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("model", "rows"), [("plain", "prompts"), ("chat", "prompts"), ("chat", "chats")]
)
def test_loss_equals_sft_trainers(make_writer, files, model, rows, tmp_path):
    import datasets
    import trl

    trainer = make_writer(model, rows)
    trainer.start(CONFIG, 0, 1)
    ours = trainer.train_epoch(1)["val_loss"]
    trainer.export(tmp_path / "export")

    records = read(files[rows])
    if (model, rows) == ("chat", "prompts"):
        turns = [("user", "prompt"), ("assistant", "completion")]
        records = [{"messages": [{"role": r, "content": x[c]} for r, c in turns]} for x in records]
    data = datasets.Dataset.from_list(records)
    settings = trl.SFTConfig(
        tmp_path / "trl",
        assistant_only_loss=model == "chat",
        per_device_eval_batch_size=len(data),  # It would take the mean of the batches' means.
        bf16=False,
        use_cpu=True,
    )
    theirs = trl.SFTTrainer(str(tmp_path / "export"), settings, train_dataset=data)
    assert ours == pytest.approx(theirs.evaluate(data)["eval_loss"], rel=1e-4)


def test_seq2seq_loss_equals_the_models_own(make_writer, answers_jsonl, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    trainer = make_writer("seq2seq")
    trainer.start(CONFIG, 0, 1)
    ours = trainer.train_epoch(1)["val_loss"]
    trainer.export(tmp_path)

    rows, tokenizer = pd.DataFrame(read(answers_jsonl)), AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer(
        [*rows["prompt"]], text_target=[*rows["completion"]], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    theirs = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)(**batch).loss.item()
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_worker_keeps_the_frozen_weights_in_half_precision_and_saves_none(make_writer, tmp_path):
    import torch
    from safetensors.torch import load_file

    trainer = make_writer()
    trainer._best_dtype = torch.bfloat16
    frozen = []
    for rank in (4, 2):
        trainer.start({"lora": rank}, 0, 1)
        trainer.train_epoch(1)
        frozen.append([one for one in trainer.network.parameters() if not one.requires_grad])
    assert all(a is b and a.dtype == torch.bfloat16 for a, b in zip(*frozen, strict=True))
    trainer.save(tmp_path)
    saved = [name for file in tmp_path.glob("*.safetensors") for name in load_file(file)]
    assert {name for name in saved if "lora_" not in name} == {"steps"}


@pytest.mark.parametrize(("batch_size", "distinct"), [(8, 6), (100, 4)])
def test_stretches_train_as_whole_epochs_do(make_writer, batch_size, distinct):
    whole, divided = make_writer(), make_writer(evaluations=3)
    for trainer in (whole, divided):
        trainer.start(CONFIG | {"batch_size": batch_size}, 0, 2)
    scores = pd.DataFrame(map(divided.train_epoch, range(1, 7)))
    losses = scores["val_loss"].tolist()
    assert len(set(losses)) == distinct and scores["loss"].notna().all()
    assert losses[2::3] == [whole.train_epoch(epoch)["val_loss"] for epoch in (1, 2)]


@pytest.mark.parametrize("model", ["plain", "chat", "seq2seq"])
def test_too_little_memory_gives_the_same_gradient(make_writer, model):
    import torch

    trainer, rows = make_writer(model), np.arange(8)
    trainer.start(CONFIG, 0, 1)
    trainer.train_epoch(1)

    def learn(room):
        """The gradient and the bytes kept for it, on a device that holds so many of those."""
        kept, backward = [], trainer._backward

        def keep(tensor):
            kept[-1] += tensor.nbytes
            if kept[-1] > room:
                raise torch.OutOfMemoryError
            return tensor

        def piece_by_piece(module, pieces, weight):
            for piece in pieces:
                kept.append(0)
                with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                    totals = backward(module, [piece], weight)
            return totals

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer, "_backward", piece_by_piece)
            trainer._learn(rows)
        trained = [one for one in trainer.network.parameters() if one.requires_grad]
        return torch.cat([one.grad.flatten() for one in trained]), kept

    whole, _ = learn(np.inf)
    trainer._memory.tokens = 1
    _, by_row = learn(np.inf)
    trainer._memory.tokens = None
    recomputed, _ = learn(min(by_row) - 1)
    torch.testing.assert_close(recomputed, whole, rtol=1e-3, atol=1e-5)
    with pytest.raises(TuneyardError, match="Out of memory on a single row"):
        learn(0)


@pytest.mark.parametrize(
    ("model", "rows", "lora"),
    [
        ("plain", "prompts", 0),
        ("plain", "chats", 0),
        ("chat", "prompts", 8),
        ("chat", "chats", 8),
        ("seq2seq", "prompts", 0),
        ("seq2seq", "chats", 0),
    ],
)
def test_the_export_has_learnt_and_writes_as_transformers_does(
    tiny_writers, files, model, rows, lora
):
    import transformers

    flags = {"data": files[rows], "model_name_or_path": tiny_writers[model], "lora": lora}
    flags |= {"lr": 0.003, "stop": 30} if model == "seq2seq" else {"lr": 0.01, "stop": 12}
    results = tuneyard.search("generate", **flags, **SEARCH, eval_every=0)
    assert results.best.test["exact_match"] > 0.6

    frame = pd.DataFrame(read(files[rows])[:12])
    ours = tuneyard.load("s").predict(frame)["prediction"].tolist()
    asked = [chat[:-1] for chat in frame["messages"]] if rows == "chats" else [*frame["prompt"]]
    if (model, rows) == ("chat", "prompts"):
        asked = [[{"role": "user", "content": prompt}] for prompt in asked]
    if model == "seq2seq":
        tokenizer = transformers.AutoTokenizer.from_pretrained("s/best")
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained("s/best")
        if rows == "chats":
            asked = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        written = (network.generate(**tokenizer(one, return_tensors="pt"))[0] for one in asked)
        theirs = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    else:
        pipeline = transformers.pipeline("text-generation", "s/best")
        theirs = [pipeline(one, return_full_text=False)[0]["generated_text"] for one in asked]
    assert ours == theirs and len(set(ours)) > 1


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_text_scores_are_sacrebleus_on_what_predict_writes(tiny_writers, answers_jsonl, held_out):
    import sacrebleu
    from support.running import status

    rows = pd.DataFrame(read(answers_jsonl)).drop_duplicates("prompt")
    train, held = rows[:100], rows[100:140]
    others = held.assign(completion=" so bad in lima")
    train.to_json("train.jsonl", orient="records", lines=True)
    pd.concat([held, others]).to_json("held.jsonl", orient="records", lines=True)
    flags = {"data": "train.jsonl", held_out: "held.jsonl", "lr": 0.005, "stop": 2}
    tuneyard.search("generate", model_name_or_path=tiny_writers["chat"], **flags, **SEARCH)

    written = tuneyard.load("s").predict(held)["prediction"].tolist()
    chrf = sacrebleu.corpus_chrf(written, [[*held["completion"]], [*others["completion"]]]).score
    exact = np.mean(
        [a.strip() == b.strip() for a, b in zip(written, held["completion"], strict=True)]
    )
    export = SearchFolder(Path("s")).read_state().exported
    prefix = "val_" * (held_out == "val")
    scores = getattr(export, held_out)
    assert 0 < chrf < 100 and scores[f"{prefix}chrf"] == pytest.approx(chrf)
    assert scores[f"{prefix}exact_match"] == pytest.approx(exact)
    baselines = status("s")["baselines"]
    untuned, nearest = (baselines[name][held_out] for name in ("untuned model", "nearest prompt"))
    assert untuned[f"{prefix}loss"] > scores[f"{prefix}loss"] and nearest[f"{prefix}loss"] is None
    assert untuned[f"{prefix}chrf"] < nearest[f"{prefix}chrf"]


def test_after_a_split_by_time_the_export_knows_the_latest_responses(tiny_writers, tmp_path):
    from tuneyard.core.family import SavedTrial
    from tuneyard.models.transformer.writing.predictor import WritingPredictor
    from tuneyard.models.transformer.writing.trainer import WritingTrainer

    people, places = ["anna", "omar"] * 80 + ["wei"] * 40, ["paris", "lima"] * 80 + ["oslo"] * 40
    asked = [f"{day} {person}" for day, person in enumerate(people)]
    rows = pd.DataFrame({"prompt": asked, "response": places})
    rows.assign(day=pd.date_range("2024", periods=200)).to_csv("rows.csv", index=False)
    given = {"data": "rows.csv", "found_split": {"rule": "time:day"}, "precision": "fp32"}
    (folder := tmp_path / "prepared").mkdir()
    prepare_text(GenerateFlags(model_name_or_path=str(tiny_writers["chat"]), **given), 0, folder)
    trainer, config = WritingTrainer(WorkerContext(folder)), {"lr": 0.01, "lora": 0}
    trainer.start(config, 0, 3)
    for epoch in (1, 2, 3):
        trainer.train_epoch(epoch)
    trainer.save(tmp_path / "saved")

    found = trainer.finish([SavedTrial(0, config, 0, 3, tmp_path / "saved")], Path("best"), None)
    assert found.test["exact_match"] == 0 and found.refitted == [0]
    assert WritingPredictor(Path("best")).predict(rows)["prediction"].equals(rows["response"])


def test_a_search_starts_from_an_earlier_ones_weights(tiny_writers, answers_jsonl):
    flags = {"data": answers_jsonl, "eval_every": 0, "stop": 1} | SEARCH
    first = tuneyard.search("generate", model_name_or_path=tiny_writers["chat"], lr=0.01, **flags)
    again = tuneyard.search("generate", restore="s", lr=1e-9, **flags | {"output": "again"})
    assert again.best.metrics["val_loss"] == pytest.approx(first.best.metrics["val_loss"], 1e-4)


def test_full_fine_tuning_searches_lower_rates_and_no_alpha(tiny_writers, answers_jsonl):
    from tuneyard import SearchSpace, TransformerModel
    from tuneyard.engine.plan import plan_new
    from tuneyard.spec.space import find_space
    from tuneyard.trainables.transformer import WriterTrainable

    def spec(space="generate", **flags):
        (scratch := Path(f"scratch{len([*Path().iterdir()])}")).mkdir()
        given = {"data": answers_jsonl, "model_name_or_path": tiny_writers["chat"]} | flags
        return plan_new(find_space(space), given, scratch).spec

    adapted, full, both = spec(), spec(lora=0), spec(lora=[0, 8])
    assert sorted(adapted.searched) == ["batch_size", "lora", "lora_alpha", "lr"]
    assert sorted(full.searched) == ["batch_size", "lr"]
    assert full.params["lr"].high == pytest.approx(adapted.params["lr"].high / 10)
    assert "lr_factor" in both.searched and "lr" not in both.params
    with pytest.raises(InputError, match="lora_alpha"):
        spec(lora=0, lora_alpha=8)
    own = spec(SearchSpace(trainable=WriterTrainable, model=TransformerModel, params={}))
    assert own.params["lr"].values == [pytest.approx(adapted.params["lr"].high / 25)]


def test_models_are_searched_together_only_if_their_tokens_agree(tiny_writers, answers_jsonl):
    flags = {"data": answers_jsonl, "dry_run": True} | SEARCH
    models = [str(tiny_writers[name]) for name in ("chat", "seq2seq")]
    with pytest.raises(InputError, match="losses per token would not compare"):
        tuneyard.search("generate", model_name_or_path=models, **flags)
    copy = str(shutil.copytree(models[0], Path("copy").resolve()))
    flags |= {"dry_run": False, "trials": 2, "stop": 1, "eval_every": 0}
    results = tuneyard.search("generate", model_name_or_path=[models[0], copy], **flags)
    assert set(results.dataframe()["config/model_name_or_path"]) == {models[0], copy}


def test_a_model_that_only_reads_is_refused(tiny_model, answers_jsonl):
    with pytest.raises(InputError, match="bert model, which reads texts and does not write"):
        tuneyard.search("generate", data=answers_jsonl, model_name_or_path=tiny_model, **SEARCH)
