"""Uploads a search's winner to the Hugging Face Hub, with a model card."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from tuneyard.core.manifest import MANIFEST, UNLISTED_EXPORT, exported_files
from tuneyard.data.text.pretrained import first_line
from tuneyard.data.text.task import TASK_FILE, Task
from tuneyard.errors import InputError, TuneyardError

CARD_FILE = "README.md"
_CHAT = '[{"role": "user", "content": "Your text"}]'


def check_push(repo: str) -> None:
    """Refuses what would fail at the end of a search, without contacting the hub."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise InputError(
            f'"{repo}" is not a repository name. Give NAME or OWNER/NAME, in letters, digits, '
            "hyphens, underscores and dots, at most 96 of them."
        ) from error
    if not huggingface_hub.get_token():
        raise InputError(
            f"Pushing to {repo} needs a Hugging Face token that may write. "
            "Set HF_TOKEN or run `hf auth login`.",
            flag="HF_TOKEN",
        )


def push(best: Path, repo: str, private: bool = True) -> str:
    """Uploads an exported model in one commit and returns its URL. A user's files stay here."""
    if not (best / MANIFEST).is_file():
        raise InputError(f"{best} is not an exported model. Give the best/ folder of a search.")
    if (names := exported_files(best)) is None:
        raise InputError(
            f"{best} is from an earlier release, and does not say which of its files are the "
            "model. Delete its tuneyard.json and --resume, to export it again."
        )
    check_push(repo)
    about = json.loads((best / MANIFEST).read_text(encoding="utf-8"))
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    files: dict[str, Path | bytes] = {n: best / n for n in names if not _is_litter(n)}
    # With a card's header, a README that the user has put there was written for the Hub.
    if (card := best / CARD_FILE).is_file() and card.read_bytes().startswith(b"---"):
        files[CARD_FILE] = card
    sent = {name.partition("/")[0] for name in files}
    if left := sorted(n for n in {p.name for p in best.iterdir()} - sent if not _is_litter(n)):
        logging.getLogger(__name__).warning(f"Not the model's, so not sent: {', '.join(left)}")
    try:
        with disable_progress_bars():
            created = api.create_repo(repo, private=private, exist_ok=True)
            there = api.model_info(created.repo_id)
            # An existing repository keeps its visibility, whatever was asked for.
            if private and not there.private:
                raise InputError(
                    f"{created.repo_id} exists and is public, so nothing was uploaded. "
                    "Choose another name, make it private, or ask for a public upload."
                )
            files.setdefault(CARD_FILE, model_card(best, created.repo_id, about).encode())
            # An earlier winner's tokenizer or code would be loaded with this one's weights.
            earlier = {file.rfilename for file in there.siblings or ()}
            stale = filter(UNLISTED_EXPORT.fullmatch, earlier - files.keys())
            added = [CommitOperationAdd(name, content) for name, content in files.items()]
            deleted = map(CommitOperationDelete, stale if MANIFEST in earlier else ())
            message = f"Upload trial {about['trial']}, epoch {about['epoch']}"
            api.create_commit(created.repo_id, [*added, *deleted], commit_message=message)
    except TuneyardError:
        raise
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        reason = getattr(error, "server_message", None) or first_line(error)
        raise TuneyardError(
            f"Could not push to {repo}: {reason}. Check the connection, and that the token may "
            f"write there. The model is safe in {best}; send it with `tuneyard push`."
        ) from error
    return str(created)


def _is_litter(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in Path(name).parts)


def model_card(best: Path, repo: str, about: dict[str, Any]) -> str:
    header = ModelCardData(tags=["tuneyard"])
    facts = [f"Trial {about['trial']} of a Tuneyard search, after epoch {about['epoch']}."]
    usage = (
        "import tuneyard\nfrom huggingface_hub import snapshot_download\n\n"
        f'model = tuneyard.load(snapshot_download("{repo}"))\nmodel.predict(frame)'
    )
    if (best / TASK_FILE).is_file():
        task = Task.read(best)
        header.library_name = "transformers"
        classifies = f"{'token' if task.target.per_word else 'text'}-classification"
        header.pipeline_tag = "text-generation" if task.writing else classifies
        if task.base_model:
            header.base_model = task.base_model
            facts.append(f"Fine-tuned from `{task.base_model}`.")
        verb, joined = "writes" if task.writing else "predicts", task.writing and task.inputs[1:]
        does = f"{verb} `{task.label}` from {_quoted(task.inputs)}"
        facts.append(f"It {'writes the next reply of a chat' if task.kind == 'chat' else does}.")
        facts += ["The prompt has an empty line between them."] if joined else []
        if task.labels:
            facts.append(f"Labels: {_quoted(task.labels)}.")
        if task.threshold:
            which = f"`{task.labels[task.positive]}`" if task.kind == "classes" else "A label"
            facts.append(f"{which} is predicted above a probability of {task.threshold:.4g}.")
        if not (best / "code").is_dir():
            usage = _usage(task, repo, header.pipeline_tag)
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {repo.rpartition('/')[2]}",
        " ".join(facts),
        f"## Use\n\n```python\n{usage}\n```",
        _table("Hyperparameters", about["config"]),
        _table("Validation scores", about["metrics"]),
        f"The model was chosen by `{about['metric']}`, so that score is optimistic.",
        _table("Test scores", about.get("test") or {}),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _usage(task: Task, repo: str, pipeline: str) -> str:
    """Code that needs only transformers, and answers as `predict` does."""
    if not task.writing or task.writing.decoder_start is None:
        return (
            "from transformers import pipeline\n\n"
            f'model = pipeline("{pipeline}", model="{repo}")\n{_call(task)}'
        )
    encode = 'tokenizer("Your text", return_tensors="pt")'
    if task.writing.has_template:
        options = 'add_generation_prompt=True, return_tensors="pt"'
        encode = f"tokenizer.apply_chat_template({_CHAT}, {options})"
    return (
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
        f'tokenizer = AutoTokenizer.from_pretrained("{repo}")\n'
        f'model = AutoModelForSeq2SeqLM.from_pretrained("{repo}")\n'
        f"inputs = {encode}\n"
        "answer = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"
    )


def _call(task: Task) -> str:
    if task.writing:
        prompt = _CHAT if task.writing.has_template else '"Your text"'
        options = "return_full_text=False, clean_up_tokenization_spaces=False"
        return f'answer = model({prompt}, {options})[0]["generated_text"]'
    if task.target.per_word:
        return 'model("Your text", aggregation_strategy="first")'
    pair = '{"text": "One text", "text_pair": "Another"}'
    every = ", top_k=None" if task.threshold else ""
    text = pair if len(task.inputs) == 2 else '"Your text"'
    return f"model({text}, truncation=True{every})"


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(title: str, values: dict[str, Any]) -> str:
    texts = (f"{value:.4g}" if isinstance(value, float) else value for value in values.values())
    rows = [f"| `{name}` | {text} |" for name, text in zip(values, texts, strict=True)]
    return "\n".join([f"## {title}\n", "| Name | Value |", "|---|---|", *rows]) if rows else ""
