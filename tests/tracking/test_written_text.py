"""A model that writes gives one text, however it is asked: `predict`, MLflow, app or Hub card."""

import json
import re
from contextlib import chdir
from itertools import product

import pandas as pd
import pytest
from support.app import box, press, serving, visit
from support.browser import browser_page
from support.running import as_flags, mlflow_runs, status
from support.served import served

import tuneyard
from tuneyard.cli.main import run
from tuneyard.models.transformer.hub import model_card

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Rows with")]

ANSWERS = {"good": "=good\nfilm", "bad": "so , bad"}
PROMPTS = ["it was good", "it was bad"]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CELLS = {"prompt": PROMPTS, "messages": [chat(PROMPTS[0]), chat("anna", "so", PROMPTS[1])]}


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_decoder):
    """A folder with a search named for each input column, whose winner has learnt `ANSWERS`."""
    starts = [*map(" ".join, product(["film", "it", "food", "anna"], ["was", "so", "very", "in"]))]
    pairs = [(f"{start} {word}", text) for start in starts for word, text in ANSWERS.items()]
    with chdir(folder := tmp_path_factory.mktemp("written")):
        rows = {
            "prompt": pd.DataFrame(pairs, columns=["prompt", "response"]),
            "messages": pd.DataFrame({"messages": [chat(*pair) for pair in pairs]}),
        }
        for name, frame in rows.items():
            frame.to_json(f"{name}.jsonl", orient="records", lines=True)
            flags = {"data": f"{name}.jsonl", "model_name_or_path": tiny_decoder, "lora": 0}
            flags |= {"lr": 0.01, "trials": 1, "stop": 20, "eval_every": 0, "precision": "fp32"}
            logged = {"mlflow": f"sqlite:///{folder}/mlflow.db", "register": name}
            flags |= logged if name == "messages" else {"mlflow": "off"}
            assert run(["generate", *as_flags(flags), "--output", name, "--debug"]) == 0
    return folder


def predicted(home, column, cells):
    return list(tuneyard.load(home / column).predict(pd.DataFrame({column: cells}))["prediction"])


def test_mlflow_has_the_texts_scores_of_the_winner_and_the_baselines(home):
    found = status(home / "messages")
    logged = mlflow_runs(f"sqlite:///{home}/mlflow.db", home / "messages")[0].data.metrics
    for metric in ("chrf", "exact_match"):
        assert logged[f"test_{metric}"] == found["best"]["test"][metric]
        for name in ("untuned model", "nearest prompt"):
            assert logged[f"{name}/test_{metric}"] == found["baselines"][name]["test"][metric]
    assert "nearest prompt/test_loss" not in logged


@pytest.mark.parametrize("cells", CELLS.values(), ids=["texts", "chats"])
def test_the_loaded_model_answers_one_row_or_several(home, cells):
    import mlflow

    (about,) = (home / "mlartifacts").rglob("MLmodel")
    model, column = mlflow.pyfunc.load_model(str(about.parent)), "messages"
    expected = predicted(home, column, cells)
    for rows in (slice(None), slice(1), slice(1, 2)):
        for given in (pd.DataFrame({column: cells[rows]}), {column: cells[rows]}):
            assert list(model.predict(given)["prediction"]) == expected[rows]
    for cell, answer in zip(cells, expected, strict=True):
        assert list(model.predict({column: cell})["prediction"]) == [answer]


def test_the_server_answers_chats_and_texts_in_every_form(home):
    cells = [*CELLS["messages"], "it was\nbad"]
    expected = predicted(home, "messages", cells)
    with served(home, "models:/messages/1") as post:
        for rows in (slice(None), slice(1), slice(1, 2), slice(2, 3)):
            frame = pd.DataFrame({"messages": cells[rows]})
            for request in (
                frame.to_csv(index=False),
                {"dataframe_records": frame.to_dict("records")},
                {"dataframe_split": frame.to_dict("split")},
                {"inputs": frame.to_dict("list")},
                {"instances": frame.to_dict("records")},
            ):
                assert list(post(request)["prediction"]) == expected[rows]
        assert list(post({"inputs": {"messages": cells[1]}})["prediction"]) == expected[1:2]
        assert "is not a chat" in post({"inputs": {"messages": [[{"role": "tool"}]]}})


def test_the_app_shows_sample_answers_and_answers_a_typed_prompt(home):
    with serving(home, "--mlflow", "off") as app, browser_page() as page:
        visit(page, app.link("searches", search="messages"))
        assert page.locator(".ty-sample .ty-text").last.inner_text() in ANSWERS.values()
        page.get_by_role("tab", name="Try the winner").click()
        box(page, "messages").fill(PROMPTS[0])
        press(page, "Predict")
        assert page.locator(".ty-prediction").inner_text(timeout=120_000) == ANSWERS["good"]


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl", "parquet"])
def test_predict_writes_answers_whole_and_chats_that_it_can_read_again(home, ending):
    def answers(data, output):
        assert run(["predict", str(home / "messages"), "--data", data, "--output", output]) == 0

    chats = [chat(PROMPTS[0]), chat('it\'s "so"\n', "so", "food"), chat(PROMPTS[1])]
    pd.DataFrame({"messages": chats}).to_json("new.jsonl", orient="records", lines=True)
    expected = predicted(home, "messages", chats)
    assert expected[::2] == [*ANSWERS.values()]
    answers("new.jsonl", f"out.{ending}")
    answers(f"out.{ending}", "again.jsonl")
    again = pd.read_json("again.jsonl", lines=True)
    assert list(again["prediction"]) == expected
    assert again["input_prediction"][0] == "'" * (ending == "csv") + ANSWERS["good"]


@pytest.mark.parametrize("column", CELLS)
def test_the_model_cards_example_writes_what_predict_does(home, column):
    best = home / column / "best"
    card = model_card(best, str(best), json.loads((best / "tuneyard.json").read_text()))
    assert "pipeline_tag: text-generation" in card and "`chrf`" in card
    usage = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    for prompt in PROMPTS:
        exec(usage.replace("Your text", prompt), names := {})
        assert [names["answer"]] == predicted(home, column, [prompt])
