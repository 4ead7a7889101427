import pytest

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TextFlags
from tuneyard.data.text.prepare import prepare_text


@pytest.fixture
def make_trainer(tiny_model, reviews_csv, names_conll, topics_jsonl, tmp_path_factory):
    """A trainer for "classes", "pairs", "number", "multilabel" or "tags", and its preparation."""
    from tuneyard.models.transformer.trainer import TransformerTrainer

    def make(kind="classes", model=None, restore=None, gpus=0, **flags):
        columns = {
            "pairs": {"first_sequence": "text", "second_sequence": "reply"},
            "number": {"label": "year"},
            "multilabel": {"data": str(topics_jsonl)},
        }
        base = {"data": str(names_conll if kind == "tags" else reviews_csv), "precision": "fp32"}
        base |= {} if restore else {"model_name_or_path": str(tiny_model)}
        folder = tmp_path_factory.mktemp("prepared")
        given = TextFlags(**base | columns.get(kind, {}) | flags)
        prepared = prepare_text(given, 0, folder, restore, tags=kind == "tags")
        return TransformerTrainer(WorkerContext(folder, model, gpus=gpus)), prepared

    return make


@pytest.fixture
def tested():
    """What `finish` would report of a trainer's current weights."""

    def scores(trainer):
        return trainer._scorer.test_scores(trainer._test_logits(), trainer._val_logits())

    return scores
