"""What is said and shown of a search whose model writes."""

import pytest
from support.browser import browser_page
from support.journals import review_of, stored

from tuneyard.cli.main import run
from tuneyard.report import tables
from tuneyard.report.comparison import Comparison
from tuneyard.report.page import write_report
from tuneyard.report.review import Review
from tuneyard.report.verdict import facts, verdict
from tuneyard.spec.search_spec import Code
from tuneyard.store.results import status_json

TEXT = "<img src=x> **b**\n  {{ 1 }} " + "w" * 300


def writer(ours=40.0, nearest=30.0, split="test", loss=2.0, model="small"):
    def scores(chrf, loss):
        texts = {"loss": loss, "exact_match": 0.25, "chrf": chrf}
        val = {f"val_{name}": one for name, one in texts.items()}
        return {"val": val} if split == "val" else {"val": {"val_loss": loss}, "test": texts}

    lead = {split: {"chrf": (ours - nearest - 2, ours - nearest + 2)}}
    sample = {"prompt": TEXT, "response": "Yes", "before": "\n\n", "after": TEXT}
    exported = {
        split: scores(ours, loss)[split],
        "baselines": {"untuned model": scores(9.0, 4.0), "nearest prompt": scores(nearest, None)},
        "leads": {"nearest prompt": lead},
        "fit": {"kind": "samples", "rows": [sample]},
    }
    fields = {"code": Code(trainable="m:T", kind="writer"), "data": {"model_name_or_path": model}}
    return review_of([({}, [loss])], exported=exported, metric="val_loss", **fields)


def words(review):
    said = verdict(review)
    return " ".join([said.sentence, *said.remarks])


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_texts_scores_stand_beside_the_baselines(split, tmp_path):
    review = writer(split=split)
    rows = [[cell.text for cell in row.cells] for row in tables.beside_baselines(review.state).rows]
    assert [row[1:] for row in rows[-2:]] == [
        ["exact_match", "0.2500", "0.2500", "0.2500"],
        ["chrf", "40.00", "9.000", "30.00"],
    ]
    assert len(rows) == (3 if split == "val" else 4)
    assert any(fact.name.endswith("chrf") and fact.value == "40.00" for fact in facts(review))
    best = status_json(stored(review, tmp_path / "s"))["best"]
    assert (best["test"]["chrf"] if split == "test" else best["metrics"]["val_chrf"]) == 40
    assert "chrf of 40.00, ahead of the nearest prompt baseline's 30.00" in words(review)
    assert "Copying" not in words(review)


@pytest.mark.parametrize(
    ("nearest", "verb", "how"), [(50.0, "trails", "better than"), (40.0, "only matches", "as well")]
)
def test_the_verdict_says_when_copying_is_as_good(nearest, verb, how, tmp_path, capsys):
    review = writer(nearest=nearest)
    assert f"but its chrf of 40.00 {verb} the nearest prompt" in verdict(review).sentence
    assert run(["status", str(stored(review, tmp_path / "s"))]) == 0
    for said in (words(review), " ".join(capsys.readouterr().out.split())):
        assert f"nearest training prompt answers {how}" in said and "more training rows" in said


def test_different_models_are_compared_by_chrf_and_not_by_their_tokens_loss(tmp_path):
    def compared(model):
        pair = {"a": writer(), "b": writer(ours=35.0, loss=1.0, model=model)}
        folders = (stored(review, tmp_path / model / name) for name, review in pair.items())
        return Comparison([*map(Review.read, folders)])

    assert "b has the best val_loss, 1.000" in compared("small").verdict
    assert "a has the best chrf, 40.00" in (other := compared("large")).verdict
    rows = [[cell.text for cell in row.cells] for row in other.tables()["Results"].rows]
    assert ["test chrf", "40.00", "35.00"] in rows
    assert ["test exact_match, nearest prompt baseline", "0.2500", "0.2500"] in rows


@pytest.mark.slow
def test_sample_answers_stay_text_keep_their_lines_and_wrap(tmp_path):
    write_report(folder := stored(writer(), tmp_path / "s"))
    with browser_page(width=400) as page:
        page.goto(folder.report.as_uri())
        assert page.locator(".sample dd").all_inner_texts() == [TEXT, "Yes", "(blank)", TEXT]
        assert page.locator("img").count() == 0
        assert page.locator(".sample dd").first.evaluate("e => e.scrollWidth <= e.clientWidth")
        assert "no summary" not in page.inner_text("main")
