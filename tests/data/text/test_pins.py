"""A search keeps the commits that it began with, while the hub's main branches move on."""

import hashlib
import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from support.running import status

import tuneyard
from tuneyard.core.flags import TextFlags
from tuneyard.data.text.prepare import prepare_text

pytestmark = pytest.mark.slow

OLD, NEW = "a" * 40, "b" * 40
API = re.compile(r"/api/\w+/me/(\w+)(?:/(revision|tree|paths-info)/(\w+))?")
FILE = re.compile(r"(?:/datasets)?/me/(\w+)/resolve/(\w+)/(.+)")


class Hub(BaseHTTPRequestHandler):
    """Serves the folders `server.root/NAME/COMMIT`, with `server.main` as every main branch."""

    def snapshot(self, name, revision):
        return self.server.root / name / (self.server.main if revision == "main" else revision)

    def do_GET(self):
        path = urlparse(self.path).path
        if asked := FILE.fullmatch(path):
            file = self.snapshot(asked[1], asked[2]) / asked[3]
            body = file.read_bytes() if file.is_file() else None
            return self.answer(body, file.parent.name)
        asked = API.fullmatch(path)
        if not asked or not (folder := self.snapshot(asked[1], asked[3] or "main")).is_dir():
            return self.answer(None, "")
        content = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": folder.name}
            for file in folder.iterdir()
        ]
        if asked[2] == "paths-info":
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            content = [file for file in content if file["path"] in form["paths"]]
        elif asked[2] != "tree":
            content = {"id": f"me/{asked[1]}", "sha": folder.name}
        return self.answer(json.dumps(content).encode(), folder.name)

    do_HEAD = do_POST = do_GET

    def answer(self, body, commit):
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny_model, reviews_csv, tmp_path, monkeypatch):
    """me/model, me/words and me/reviews, each of which differs between OLD and NEW."""
    root = tmp_path / "hub"
    for commit, rows in {OLD: 60, NEW: 80}.items():
        for name in ("model", "words"):
            shutil.copytree(tiny_model, root / name / commit)
        (root / "reviews" / commit).mkdir(parents=True)
        pd.read_csv(reviews_csv)[:rows].to_parquet(root / "reviews" / commit / "train.parquet")
    weights = root / "model" / NEW / "model.safetensors"
    save_file({name: -array for name, array in load_file(weights).items()}, weights)
    words = root / "words" / NEW / "tokenizer.json"
    words.write_text(words.read_text().replace('"film"', '"movie"'))

    def loopback_only(host, *arguments, find=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return find(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.main = root, OLD
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "socket.getaddrinfo": loopback_only,
            "huggingface_hub.constants.ENDPOINT": url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": (
                url + "/{repo_id}/resolve/{revision}/{filename}"
            ),
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "cache"),
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
            "huggingface_hub.hf_api.api.endpoint": url,
            "datasets.config.HF_ENDPOINT": url,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
        }.items():
            monkeypatch.setattr(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prepare(tmp_path_factory):
    """What was prepared, and the bytes that trials would get."""

    def run(**flags):
        folder = tmp_path_factory.mktemp("prepared")
        prepared = prepare_text(TextFlags(**flags), 0, folder)
        files = ("pretrained/model.safetensors", "tokenizer/tokenizer.json")
        return prepared, [prepared.fingerprint, *((folder / file).read_bytes() for file in files)]

    return run


def test_model_tokenizer_and_data_set_stay_at_their_commits(hub, prepare):
    names = {"model_name_or_path": "me/model", "preprocessor": "me/words"}
    names |= {"dataset_name": "me/reviews"}
    first, began = prepare(**names)
    assert first.settled["revisions"] == dict.fromkeys(names, OLD)
    assert {f"{name} is pinned to commit {OLD}." for name in names.values()} <= set(first.summary)

    hub.main = NEW
    for cache in ("cache", "datasets"):  # As on another machine.
        shutil.rmtree(cache)
    later, moved = prepare(**names)
    assert later.settled["revisions"] == dict.fromkeys(names, NEW)
    assert all(now != then for now, then in zip(moved, began, strict=True))
    assert prepare(**names, **first.settled) == (first, began)


def test_a_pinned_model_works_offline_if_it_is_cached(hub, prepare, reviews_csv, monkeypatch):
    flags = {"model_name_or_path": "me/model", "data": str(reviews_csv)}
    first, began = prepare(**flags)
    hub.main = NEW
    prepare(**flags)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.root = Path("nowhere")
    assert prepare(**flags, **first.settled) == (first, began)
    with pytest.raises(tuneyard.InputError, match="at commit c{40}, which is not cached"):
        prepare(**flags, revisions={"model_name_or_path": "c" * 40})


def test_a_folder_has_no_pin(prepare, tiny_model, reviews_csv):
    prepared = prepare(model_name_or_path=str(tiny_model), data=str(reviews_csv))[0]
    assert "revisions" not in prepared.settled


def test_a_resumed_search_trains_on_the_weights_that_it_began_with(hub, reviews_csv):
    flags = {"model_name_or_path": "me/model", "data": reviews_csv, "schedule": "random"}
    flags |= {"stop": 1, "mlflow": "off", "debug": True}
    tuneyard.search("text", **flags, trials=2, output="whole")
    tuneyard.search("text", **flags, trials=1, output="halves")
    hub.main = NEW
    tuneyard.search(resume="halves", trials=2, debug=True)
    whole, halves = ([t["history"] for t in status(s)["trials"]] for s in ("whole", "halves"))
    assert len(whole) == 2 and halves == whole
