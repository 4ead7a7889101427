"""The Launch page, drawn without a browser."""

import sys

import pytest
from streamlit.testing.v1 import AppTest
from support.journals import review_of

from tuneyard import search_spaces
from tuneyard.core.registry import SAMPLERS, SCHEDULERS
from tuneyard.decisions.samplers import RandomSampler
from tuneyard.decisions.schedulers import ToTheEnd
from tuneyard.report.page import report_page

pytestmark = pytest.mark.slow


class Patient(ToTheEnd):
    rungs = (5,)
    description = "judged once, after epoch 5"


class Dice(RandomSampler):
    description = "thrown with dice"


@pytest.fixture(autouse=True)
def main_module(monkeypatch):
    """Streamlit leaves its page as `__main__`, which a later test's spawned process would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def launch_page():
    from tuneyard.app.mlflow_ui import MlflowUi
    from tuneyard.app.views import launch

    launch.page(MlflowUi(None), print)


def opened(**link):
    page = AppTest.from_function(launch_page, default_timeout=120)
    page.query_params.update(link)
    assert not page.run().exception
    return page


def said(page):
    return " ".join(element.proto.body for element in page.get("html"))


def test_a_registered_schedule_and_sampler_appear_in_the_form_and_the_report(monkeypatch):
    monkeypatch.setitem(SCHEDULERS, "patient", f"{__name__}:Patient")
    monkeypatch.setitem(SAMPLERS, "dice", f"{__name__}:Dice")
    options = {box.label: box.options for box in opened().selectbox}
    assert "patient" in options["Schedule"] and "dice" in options["Sampler"]
    sentence = "Trials thrown with dice; judged once, after epoch 5."
    chosen = said(opened(schedule="patient", sampler="dice", grace_period="2", stop="9"))
    assert sentence in chosen and "to mend" not in chosen
    assert sentence in report_page(review_of([], schedule="patient", sampler="dice"))


def test_a_range_of_epochs_needs_a_schedule_with_rungs():
    assert "a schedule that prunes" in said(opened(schedule="random", grace_period="2", stop="9"))


def test_a_range_of_epochs_may_begin_inside_an_epoch():
    page = opened(space="text", grace_period="0.25", stop="1", eval_every="500")
    assert "ASHA prunes from epoch 0.25 on." in said(page)
    assert "--grace_period 0.25" in page.code[0].value and "--eval_every 500" in page.code[0].value
    assert "fewest epochs first" in said(opened(space="text", grace_period="1.5", stop="1"))


@pytest.mark.parametrize(
    ("space", "boxes"),
    [
        ("table", {"Columns to predict", "Backend"}),
        ("text", {"Label column", "Tokenizer", "Distributed", "Hub token"}),
        ("tokens", {"Tags column", "Tokenizer", "Distributed", "Hub token"}),
        ("mine.py", {"Backend", "Distributed", "Hub token"}),
    ],
)
def test_each_space_has_the_boxes_of_its_family(space, boxes):
    page = opened(space=space, address="auto", revisions="abc")
    drawn = (*page.selectbox, *page.multiselect, *page.text_input, *page.checkbox)
    optional = {"Columns to predict", "Label column", "Tags column", "Tokenizer", "Backend"}
    optional |= {"Distributed", "Hub token"}
    assert {box.label.partition(":")[0] for box in drawn} & optional == boxes
    assert "revisions" not in page.code[0].value


def test_generate_asks_for_prompts_or_chats_and_nothing_about_classes(tmp_path):
    (file := tmp_path / "pairs.csv").write_text("task,context,answer\na,b,c\n")
    page = opened(space="generate", data=str(file), prompt="task,context", response="answer")
    labels = {box.label for box in (*page.selectbox, *page.text_input)}
    assert {"Prompt column", "Response column", "Chat column"} <= labels
    assert not {"Label column", "Kind of target", "Class weights", "Threshold"} & labels
    assert "--prompt task,context" in page.code[0].value and "to mend" not in said(page)
    assert "no column" in said(opened(space="generate", data=str(file), messages="chat"))


@pytest.mark.parametrize(("space", "model"), [("text", "MiniLM"), ("generate", "SmolLM2")])
def test_each_space_shows_its_own_default_model(space, model):
    shown = {box.label: box.placeholder for box in opened(space=space).text_input}
    assert model in shown["Pretrained model"]


def test_an_error_calls_a_flag_by_the_label_of_its_box_if_it_has_one():
    assert "“Rank by” is set above" in said(opened(metric="val_loss", more="--metric val_f1"))
    assert "--resume is on the Searches page" in said(opened(more="--resume it"))


def test_an_empty_box_shows_the_spaces_value_even_if_that_is_zero():
    shown = {box.label: box.placeholder for box in opened(space="auto").text_input}
    assert shown["GPUs per trial"] == "0"


def test_a_secret_is_known_in_another_box_after_its_own_was_hidden():
    page, token = opened(space="text"), "sesame-sesame-sesame"
    page.text_input(key="box--HF_TOKEN (masked)").set_value(token).run()
    page.segmented_control(key="box--space-view").set_value("table").run()
    page.text_input(key="box--output").set_value(token).run()
    assert "looks like a secret" in said(page) and token not in page.code[0].value
    page.segmented_control(key="box--space-view").set_value("text").run()
    assert "With HF_TOKEN set" in said(page)


def test_a_script_is_launched_with_a_warning_that_it_will_run():
    page = opened(space="script", script="sh a.sh {lr}", more="--lr [1,2]", metric="loss")
    assert "script 'sh a.sh {lr}'" in page.code[0].value and "--lr '[1,2]'" in page.code[0].value
    assert "run the code in sh a.sh {lr}" in said(page) and "to mend" not in said(page)


def test_pbt_is_offered_with_its_own_defaults_and_what_it_would_change():
    page = opened(space="table", schedule="pbt", lr="0.1")
    assert "every 4 epochs" in said(page) and "another batch_size, dropout, w" in said(page)
    assert [box.placeholder for box in page.text_input if box.label == "Trials"] == ["8"]
    assert "cannot train under PBT" in said(opened(space="text", schedule="pbt"))


def test_a_function_space_lists_its_conditions_and_has_no_epoch_limit(tmp_path, monkeypatch):
    (tmp_path / "optimizers.py").write_text(
        "from ray import tune\nimport tuneyard\n"
        "params = {'kind': tune.choice(['sgd', 'adam']), 'momentum': tune.uniform(0, 1)}\n"
        "params['width'] = tune.sample_from(lambda: 4)\n"
        "SPACE = tuneyard.SearchSpace(len, params, only_if={'momentum': {'kind': 'sgd'}}, seed=1)"
    )
    monkeypatch.setattr(search_spaces, "__path__", [*search_spaces.__path__, str(tmp_path)])
    shown = said(opened(space="optimizers"))
    assert "0 to 1, only if kind is sgd" in shown and "computed by a function" in shown
    assert "No limit" in shown
