import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import pytest

from tuneyard.core.flags import GenerateFlags, TableFlags, TextFlags


@pytest.fixture(scope="module")
def child():
    """Another process, in which no framework has started."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    yield pool
    for process in multiprocessing.active_children():
        process.kill()  # After a failure it may be waiting for another rank.
    pool.shutdown()


@pytest.fixture(scope="session")
def bands(shop_files, tmp_path_factory):
    """Two classes, prepared from 600 training rows."""
    from tuneyard.data.table.prepare import prepare_table

    folder = tmp_path_factory.mktemp("bands")
    files = {"data": str(shop_files["data"]), "val": {"val": str(shop_files["val"])}}
    prepare_table(TableFlags(**files, target="band", drop="rent"), 0, folder)
    return folder


@pytest.fixture(scope="session")
def texts(tiny_model, reviews_csv, names_conll, tiny_writers, chats_jsonl, tmp_path_factory):
    """Prepared folders by kind. Tags have 96 training rows, and the others 160."""
    from tuneyard.data.text.prepare import prepare_text

    base = {"model_name_or_path": str(tiny_model), "precision": "fp32"}
    base |= {"per_device_eval_batch_size": 5}
    # Near 2,005, float32 would round a prediction more coarsely than the tests compare.
    ages = tmp_path_factory.mktemp("ages") / "ages.csv"
    pd.read_csv(reviews_csv).eval("age = year - 2000").to_csv(ages, index=False)
    folders = {}
    for kind, flags in [
        ("classes", {"data": str(reviews_csv)}),
        ("number", {"data": str(ages), "label": "age", "first_sequence": "text"}),
        ("tags", {"data": str(names_conll)}),
    ]:
        folders[kind] = tmp_path_factory.mktemp(kind)
        prepare_text(TextFlags(**base | flags), 0, folders[kind], tags=kind == "tags")
    folders["chats"] = tmp_path_factory.mktemp("chats")
    chats = base | {"data": str(chats_jsonl), "model_name_or_path": str(tiny_writers["chat"])}
    prepare_text(GenerateFlags(**chats), 0, folders["chats"])
    return folders
