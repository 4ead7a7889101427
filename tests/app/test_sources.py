import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pytest

from tuneyard.app import sources


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlparse(self.path)
        (words,) = parse_qs(address.query)["search"]
        if words == "hang":
            self.server.over.wait()
            return
        found = [{"id": f"{address.path.rpartition('/')[2]}/{words}"}]
        self.send_response(500 if words == "fail" else 200)
        self.end_headers()
        self.wfile.write(b"<html>" if words == "portal" else json.dumps(found).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.over = threading.Event()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.over.set()
        server.shutdown()


def test_the_hub_is_searched_for_models_and_data_sets(hub):
    assert sources.search_hub("models", "tiny & fast") == ["models/tiny & fast"]
    assert sources.search_hub("datasets", "imdb") == ["datasets/imdb"]


@pytest.mark.parametrize("words", ["hang", "fail", "portal"])
def test_a_hub_that_gives_no_answer_is_given_up_quietly(hub, words, monkeypatch, capfd):
    monkeypatch.setattr(sources, "_HUB_SECONDS", 0.3)
    assert sources.search_hub("models", words) is None
    assert capfd.readouterr() == ("", "")


def test_nearby_data_and_models_are_offered():
    names = ["a.csv", "notes.md", "sub/b.tsv.gz", "results/x/spec.json", ".git/c.json"]
    for name in [*names, "bert/config.json", "bert/tokenizer.json"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert sources.local_files() == ["a.csv", "sub/b.tsv.gz"]
    assert sources.local_models() == ["./bert"]


@pytest.mark.parametrize("name", ["a.pkl", "a.P", "a.pickle.zst", "a.pkl/", "s3://b/a.csv", "."])
def test_what_could_run_code_or_call_out_is_not_read_unasked(name):
    assert not sources.is_harmless(name)
    assert sources.is_harmless("a.csv.gz")
