import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from tuneyard.core.doubts import Doubts
from tuneyard.core.flags import ReadFlags
from tuneyard.errors import InputError
from tuneyard.models.transformer.model import TransformerModel

pytestmark = pytest.mark.slow

TEXTS = ["good", "the film was very very bad and so was the food", "so " * 80, "Zoë met anna"]


@pytest.fixture
def exported(make_trainer, tmp_path):
    from tuneyard.models.transformer.predictor import TransformerPredictor

    def export(kind="classes", model=None, epochs=1, config=None, **flags):
        trainer, _ = make_trainer(kind, model, **flags)
        trainer.start({"lr": 5e-3, "batch_size": 16} | (config or {}), 0, epochs)
        for epoch in range(1, epochs + 1):
            trainer.train_epoch(epoch)
        trainer.export(tmp_path / "best")
        return TransformerPredictor(tmp_path / "best", model), trainer

    return export


@pytest.mark.parametrize("base", ["tiny_model", "tiny_decoder"])
@pytest.mark.parametrize("kind", ["classes", "pairs", "number"])
def test_pipeline_agrees_with_predict_alone_and_in_a_batch(exported, request, kind, base):
    from transformers import pipeline

    predictor, _ = exported(kind, model_name_or_path=str(request.getfixturevalue(base)))
    frame = pd.DataFrame({"text": TEXTS, "reply": TEXTS[::-1]}, index=[7, 3, 3, 1])
    together = predictor.predict(frame)
    alone = pd.concat([predictor.predict(frame[row : row + 1]) for row in range(len(frame))])
    pd.testing.assert_frame_equal(together, alone, rtol=1e-6, atol=1e-5)
    assert list(together.index) == [7, 3, 3, 1]

    pairs = [{"text": text, "text_pair": reply} for text, reply in frame.to_numpy()]
    classify = pipeline("text-classification", model=str(predictor.folder), device="cpu")
    for size in (1, 4):
        answers = pd.DataFrame(
            classify(pairs if kind == "pairs" else TEXTS, truncation=True, batch_size=size)
        )
        ours = together["prediction" if kind == "number" else "confidence"]
        assert list(ours) == pytest.approx(list(answers["score"]), rel=1e-6, abs=1e-5)
        if kind != "number":
            assert list(together["prediction"]) == list(answers["label"])


def test_several_labels_score_alike_in_the_trial_predict_and_pipeline(
    exported, topics_jsonl, tested
):
    from sklearn.metrics import f1_score
    from transformers import pipeline

    predictor, trainer = exported("multilabel", epochs=2, test=str(topics_jsonl))
    rows, labels = pd.read_json(topics_jsonl, lines=True), ["person", "place", "praise"]
    cut = json.loads((predictor.folder / "text_task.json").read_text())["threshold"]
    answers = pipeline("text-classification", model=str(predictor.folder))([*rows.text], top_k=None)
    theirs = [sorted(one["label"] for one in row if one["score"] > cut) for row in answers]
    assert list(predictor.predict(rows)["prediction"]) == theirs and any(theirs)
    truth, given = ([[x in row for x in labels] for row in each] for each in (rows.labels, theirs))
    for mean in ("micro", "macro"):
        assert (
            1 > tested(trainer)[f"{mean}_f1"] == pytest.approx(f1_score(truth, given, average=mean))
        )


@pytest.mark.parametrize("threshold", [0.6, "best"])
def test_the_threshold_goes_with_the_model(exported, reviews_csv, threshold, tested):
    slow = {"lr": 5e-4}
    predictor, trainer = exported(config=slow, threshold=threshold, test=str(reviews_csv))
    rows = pd.read_csv(reviews_csv)
    given = predictor.predict(rows, probabilities=True)
    cut = json.loads((predictor.folder / "text_task.json").read_text())["folded"]["threshold"]
    assert (given["prediction"] == "sad").equals(given["probability_sad"] > cut)
    assert not (given["prediction"] == "sad").equals(given["probability_sad"] > 0.5)
    assert (given["prediction"] == rows["label"]).mean() == tested(trainer)["accuracy"]


def test_pipeline_agrees_on_tags(exported):
    from transformers import pipeline

    predictor, _ = exported("tags", epochs=5)
    words = ["anna", "met", "wei", "in", "oslo"]
    tag = pipeline("token-classification", model=str(predictor.folder), ignore_labels=[])
    ours = predictor.predict(pd.DataFrame({"tokens": [words]}))["prediction"][0]
    assert ours == [token["entity"] for token in tag(" ".join(words))]
    assert ours == ["B-PER", "O", "B-PER", "O", "B-LOC"]


@pytest.mark.parametrize("base", ["tiny_model", "tiny_decoder"])
def test_every_word_gets_one_tag_however_long_or_odd(exported, request, base):
    predictor, _ = exported("tags", epochs=6, model_name_or_path=str(request.getfixturevalue(base)))
    sentences = [["it", "was", "lima"] * 40, [], ["\u200b", "", "q" * 90, "omar"]]
    tags = predictor.predict(pd.DataFrame({"words": sentences}))["prediction"]
    assert list(map(len, tags)) == [120, 0, 4]
    assert tags[0] == ["O", "O", "B-LOC"] * 40 and tags[2][-1] == "B-PER"


def test_words_without_tags_are_read_from_conll_and_jsonl(exported, tmp_path):
    predictor, _ = exported("tags")
    (tmp_path / "a.txt").write_text("anna\nmet\n\noslo\n")
    (tmp_path / "a.jsonl").write_text('{"words": ["anna", "met"]}\n{"words": ["oslo"]}\n')
    conll, jsonl = (
        list(next(predictor.predict_chunks(tmp_path / name, ReadFlags(), Doubts()))[1].prediction)
        for name in ("a.txt", "a.jsonl")
    )
    assert conll == jsonl and list(map(len, conll)) == [2, 1]
    (tmp_path / "a.csv").write_text("id,words\n1,anna met\n,\n3,oslo\n")
    [(_, answers)] = predictor.predict_chunks(tmp_path / "a.csv", ReadFlags(), Doubts())
    assert list(answers.prediction) == [conll[0], [], conll[1]]
    with pytest.raises(InputError, match="holds tags, not words"):
        predictor.predict(pd.DataFrame({"tokens": [["B-PER", "O"]]}))


def test_odd_rows_are_predicted_and_counted(exported, tiny_decoder):
    predictor, _ = exported(model_name_or_path=str(tiny_decoder))
    frame = pd.DataFrame({"text": [None, "", "so " * 80]})
    assert predictor.predict(frame, doubts := Doubts()).notna().all(axis=None)
    assert [warning[-2] for warning in doubts.summary()] == ["1", "2"]
    assert list(predictor.predict(pd.DataFrame({"text": []}))) == ["prediction", "confidence"]
    with pytest.raises(InputError, match='no column "text"'):
        predictor.predict(pd.DataFrame({"body": ["good"]}))


def test_threads_that_share_a_model_each_get_their_own_answers_and_doubts(exported):
    predictor, _ = exported(max_length=12)
    texts = ["good", "so " * 10, "so " * 11, "bad " * 900, ""]  # The second just fits.
    cut, empty = ["text that was truncated to 12 tokens"], ["no text, whose prediction is a guess"]
    frame, odd = pd.DataFrame({"text": texts}), [[], [], cut, cut, empty]
    expected = predictor.predict(frame)

    def ask(number):
        rows = [number % 5, number // 5 % 5]
        answers = predictor.predict(frame.iloc[rows].set_axis([0, 1]), doubts := Doubts())
        assert list(answers.confidence) == pytest.approx(list(expected.confidence[rows]), abs=1e-5)
        assert doubts.of_rows([0, 1]) == [odd[row] for row in rows]

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, range(200)))


class DeepHead(TransformerModel):
    def build(self, config):
        from torch import nn

        model = self.pretrained(num_hidden_layers=1)
        width, outputs = config["width"], model.config.num_labels
        first = nn.Linear(model.config.hidden_size, width)
        model.classifier = nn.Sequential(first, config["activation"](), nn.Linear(width, outputs))
        return model


def test_a_users_model_predicts_as_it_was_trained(exported, reviews_csv, tested):
    from torch import nn

    config = {"width": 7, "activation": nn.Tanh}
    predictor, trainer = exported("number", DeepHead, 2, config, test=str(reviews_csv))
    frame = pd.read_csv(reviews_csv)
    error = (predictor.predict(frame)["prediction"] - frame["year"]).abs().mean()
    assert error == pytest.approx(tested(trainer)["mae"], abs=1e-3)
    with pytest.raises(InputError, match="for another model"):
        type(predictor)(predictor.folder)


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(make_trainer, tmp_path, monkeypatch):
    import torch

    from tuneyard.models.transformer.predictor import TransformerPredictor

    trainer, _ = make_trainer()
    trainer.start({}, 0, 1)
    trainer.export(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("tuneyard.models.transformer.hardware.gpu_problem", lambda gpus: "Old.")
    predictor = TransformerPredictor(tmp_path)
    assert len(predictor.predict(pd.DataFrame({"text": ["good"]}), doubts := Doubts())) == 1
    assert doubts.summary() == ["The model ran on the CPU. Old."]
