import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tuneyard.data.text.task import Task
from tuneyard.errors import InputError, TuneyardError
from tuneyard.models.transformer.hub import check_push, model_card, push

TOKEN = "hf_made_up_for_this_test"


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as one upload needs."""

    def do_GET(self):
        if self.server.private is None:
            self.answer({"error": "Repository not found"}, 404)
        else:
            files = [{"rfilename": name} for name in self.server.files]
            self.answer({"id": "me/tasks", "private": self.server.private, "siblings": files})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            request = json.loads(body)
            if self.server.private is None:
                self.server.private = request.get("visibility") == "private"
            self.answer({"url": f"{self.server.url}/me/{request['name']}"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [file | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    file = line["value"]
                    self.server.files[file["path"]] = base64.b64decode(file["content"])
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{self.server.url}/me/tasks/commit/1", "commitOid": "1"})
        else:
            self.answer({})

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.private, server.files = None, {}
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def best(tmp_path):
    about = {
        "trial": 3,
        "epoch": 4,
        "config": {"lr": 0.00031234567},
        "metric": "val_accuracy",
        "metrics": {"val_accuracy": 0.9125},
        "test": {"accuracy": 0.875},
    }
    (tmp_path / "tuneyard.json").write_text(json.dumps(about))
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    task = Task(
        **{"kind": "classes", "inputs": ["body"], "label": "queue", "labels": ["billing", "返品"]},
        **{"base_model": "org/base", "max_length": 32, "pad_id": 0, "pad_left": False},
        **{"vocabulary": 9, "trust_remote_code": False},
    )
    task.write(tmp_path)
    return tmp_path


def test_push_uploads_the_folder_privately_with_a_card(hub, best):
    before = {path.name: path.read_bytes() for path in best.iterdir()}

    assert push(best, "tasks") == f"{hub.url}/me/tasks"

    card = hub.files.pop("README.md").decode()
    assert hub.private is True
    assert hub.files == before == {path.name: path.read_bytes() for path in best.iterdir()}
    for fact in ["base_model: org/base", 'model="me/tasks"', "返品", "0.0003123", "0.875"]:
        assert fact in card
    assert TOKEN not in card


def test_the_card_names_the_class_that_the_threshold_is_about(best):
    Task.read(best).model_copy(update={"threshold": 0.3, "positive": 0}).write(best)
    card = model_card(best, "me/tasks", json.loads((best / "tuneyard.json").read_text()))
    assert "`billing` is predicted above a probability of 0.3." in card


@pytest.mark.parametrize("listed", [True, False])
def test_push_leaves_out_a_users_files_but_takes_their_card(hub, best, listed):
    own = {path.name for path in best.iterdir()}
    if listed:
        (best / "odd.tiktoken").touch()
        own.add("odd.tiktoken")
        about = json.loads((best / "tuneyard.json").read_text())
        (best / "tuneyard.json").write_text(json.dumps(about | {"files": sorted(own)}))
    for name in ("customers.csv", "keys.json", "README.md"):
        (best / name).write_text("private")
    push(best, "me/tasks")
    assert hub.files.keys() == own | {"README.md"} and b"private" not in hub.files.values()
    (best / "README.md").write_text(card := "---\nlicense: mit\n---\nMine")
    push(best, "me/tasks")
    assert hub.files["README.md"].decode() == card


def test_second_push_removes_the_first_models_files_and_no_others(hub, best):
    (best / "added_tokens.json").write_text("{}")
    push(best, "me/tasks")
    (best / "added_tokens.json").unlink()
    hub.files["LICENSE"] = b"mine"
    push(best, "me/tasks")
    assert "added_tokens.json" not in hub.files and "LICENSE" in hub.files


def test_push_can_be_public(hub, best):
    push(best, "me/tasks", private=False)
    assert hub.private is False and "model.safetensors" in hub.files


def test_a_private_push_to_a_public_repository_uploads_nothing(hub, best):
    hub.private = False
    with pytest.raises(InputError, match="exists and is public"):
        push(best, "me/tasks")
    assert not hub.files


def test_a_model_with_its_own_code_is_shown_with_tuneyard_load(hub, best):
    (best / "code" / "__pycache__").mkdir(parents=True)
    (best / "code" / "space.py").write_text("SPACE = None")
    (best / "code" / "__pycache__" / "space.pyc").write_bytes(b"0")
    push(best, "me/tasks")
    assert [name for name in hub.files if name.startswith("code/")] == ["code/space.py"]
    assert b"tuneyard.load(" in hub.files["README.md"]


def test_a_rejected_token_says_where_the_model_is(hub, best, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(TuneyardError, match="Invalid credentials.*safe in"):
        push(best, "me/tasks")


@pytest.mark.parametrize("repo", ["", "a/b/c", "my model"])
def test_a_bad_name_is_refused(repo):
    with pytest.raises(InputError, match="not a repository name"):
        check_push(repo)


def test_a_missing_token_is_refused(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(InputError, match="HF_TOKEN"):
        check_push("me/tasks")


def test_a_folder_that_is_no_export_is_refused(tmp_path):
    with pytest.raises(InputError, match="not an exported model"):
        push(tmp_path, "me/tasks")
