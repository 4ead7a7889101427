"""The text spaces, on the same engine, folder and MLflow as the tables."""

import pandas as pd
import pytest
from support.running import assert_mirrored, status

import tuneyard
from tuneyard.cli.main import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reviews(tmp_path_factory, reviews_csv, tiny_model):
    folder = tmp_path_factory.mktemp("reviews")
    rows = pd.read_csv(reviews_csv)
    for name, part in {"train": rows[:140], "en": rows[140:170], "de": rows[170:]}.items():
        part.to_csv(folder / f"{name}.csv", index=False)
    flags = {"data": folder / "train.csv", "val": f"en={folder}/en.csv,de={folder}/de.csv"}
    flags |= {"first_sequence": "text", "label": "label", "model_name_or_path": tiny_model}
    flags |= {"mlflow": f"sqlite:///{folder}/mlflow.db", "output": folder / "s"}
    settings = {"learning_rate": [3e-3, 1e-6], "per_device_train_batch_size": 8, "epochs": 8}
    settings |= {"debug": True}
    return tuneyard.search(
        "text", **flags, **settings, schedule="grid", warmup=0.1, weight_decay=0
    ), flags


def test_mean_of_the_validation_sets_is_ranked_and_predict_reproduces_each(reviews):
    results, flags = reviews
    metrics = results.best.metrics
    assert results.best.config["lr"] == 3e-3 and metrics["val_accuracy"] > 0.9
    assert metrics["val_accuracy"] == pytest.approx(
        (metrics["val_accuracy/en"] + metrics["val_accuracy/de"]) / 2
    )
    rows = flags["data"].with_name("de.csv")
    assert run(["predict", str(results.folder), "--data", str(rows), "--output", "out.csv"]) == 0
    predicted = pd.read_csv("out.csv")
    assert (predicted["prediction"] == predicted["label"]).mean() == pytest.approx(
        metrics["val_accuracy/de"]
    )


def test_pipeline_and_mlflow_agree_with_predict(reviews):
    import mlflow
    from transformers import pipeline

    results, flags = reviews
    rows = pd.read_csv(flags["data"])[:20]
    ours = tuneyard.load(results.folder).predict(rows)
    theirs = pipeline("text-classification", model=str(results.folder / "best"))(list(rows["text"]))
    assert [answer["label"] for answer in theirs] == list(ours["prediction"])
    assert [answer["score"] for answer in theirs] == pytest.approx(
        list(ours["confidence"]), abs=1e-5
    )

    assert_mirrored(flags["mlflow"], results.folder)
    (logged,) = results.folder.parent.glob("mlartifacts/models/*/artifacts")
    served = mlflow.pyfunc.load_model(str(logged)).predict(rows)
    pd.testing.assert_frame_equal(served, ours[["prediction", "confidence"]])


def test_higher_stop_is_refused_after_the_rate_has_decayed_and_restore_goes_on(reviews):
    results, flags = reviews
    with pytest.raises(tuneyard.InputError, match="decays to zero.*--restore"):
        tuneyard.search(resume=results.folder, stop=9)
    data = {name: flags[name] for name in ("data", "val", "first_sequence", "label")}
    again = tuneyard.search(
        "text", **data, restore=results.folder, lr=1e-12, trials=1, stop=1, mlflow="off", debug=True
    )
    assert again.best.metrics["val_loss"] == pytest.approx(
        results.best.metrics["val_loss"], rel=1e-4
    )


def test_tokens_gives_every_word_a_tag(names_conll, tiny_model):
    flags = {"data": names_conll, "model_name_or_path": tiny_model, "lr": 3e-3, "mlflow": "off"}
    results = tuneyard.search("tokens", **flags, trials=1, stop=8, debug=True)
    assert status(results.folder)["metric"] == "val_f1"
    assert results.best.test["f1"] > 0.8
    arguments = ["--data", str(names_conll), "--output", "out.jsonl"]
    assert run(["predict", str(results.folder), *arguments]) == 0
    predicted = pd.read_json("out.jsonl", lines=True)
    assert len(predicted) == 120
    assert list(predicted["prediction"].map(len)) == list(predicted.iloc[:, 0].map(len))


def test_listed_models_take_turns_and_a_resume_adds_one(
    topics_jsonl, tiny_model, tiny_decoder, tiny_kin, capsys
):
    models = [str(tiny_model), str(tiny_decoder)]
    flags = ["--data", str(topics_jsonl), "--stop=1", "--mlflow=off", "--debug", "--output=s"]
    assert run(["text", *flags, f"--model_name_or_path=[{models[0]}, absent/model/]"]) == 2
    assert "absent/model/ is not a folder" in capsys.readouterr().err

    assert run(["text", *flags, "--trials=2", f"--model_name_or_path={','.join(models)}"]) == 0
    said = capsys.readouterr().out
    assert "rows_per_second" in said and "No better than guessing" in said
    models.append(tiny_kin("distilbert"))
    tuneyard.search(resume="s", model_name_or_path=models, trials=3, debug=True)
    trials = status("s")["trials"]
    assert [trial["config"]["model_name_or_path"] for trial in trials] == models
    assert len({trial["history"][0]["parameters"] for trial in trials}) == 3

    again = ["text", *flags[:-1], "--dry_run"]
    assert run([*again, "--restore=s"]) == 0
    assert run([*again, "--set", "max_length=[8, 16]", f"--model_name_or_path={tiny_model}"]) == 0
    assert "truncated at 8 tokens" in " ".join(capsys.readouterr().out.split())


def test_push_is_checked_before_the_search(reviews_csv, tiny_model, monkeypatch, tmp_path):
    with pytest.raises(tuneyard.InputError, match="not a repository name"):
        tuneyard.search(
            "text",
            data=reviews_csv,
            first_sequence="text",
            label="label",
            model_name_or_path=tiny_model,
            push="a b",
        )
    assert list(tmp_path.iterdir()) == []
