"""Fits a text search's baselines, one of which is the pretrained model, frozen."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch

from tuneyard.data.scoring import Outputs
from tuneyard.data.text import baselines as simple
from tuneyard.data.text.pretrained import first_line, load_tokenizer
from tuneyard.data.text.task import PRETRAINED_FOLDER, TOKENIZER_FOLDER, TextData
from tuneyard.data.text.tokenise import encode_texts
from tuneyard.errors import TuneyardError
from tuneyard.models.transformer import network
from tuneyard.models.transformer.batches import Batch, MemoryLimit, Rows

Autocast = Callable[[], AbstractContextManager]


def baselines(
    data: TextData, prepared: Path, device: torch.device, autocast: Autocast, deadline: float | None
) -> dict[str, Outputs]:
    """The logits of each baseline that the target names. One that fails is left out."""

    def frozen(data: TextData) -> simple.Model:
        if deadline and time.time() > deadline:
            raise TuneyardError("the time budget has run out")
        return simple.linear(data, _embedder(data, prepared, device, autocast))

    kinds = {
        "trivial": simple.trivial,
        "TF-IDF": simple.tf_idf,
        "frozen model": frozen,
        "most frequent tag": simple.most_frequent_tag,
    }
    found, threads = {}, torch.get_num_threads()
    torch.set_num_threads(min(2 * threads, os.cpu_count() or 1))  # The other workers are idle now.
    for name in data.target.baselines:
        try:
            model = kinds[name](data)
            val = np.concatenate([model(part) for part in data.val.values()])
            found[name] = val, model(data.test) if data.test else None
        except Exception as error:  # No comparison is worth losing the export for.
            logging.getLogger(__name__).warning(f"No {name} baseline: {first_line(error)}.")
    torch.set_num_threads(threads)
    return found


def _embedder(
    data: TextData, prepared: Path, device: torch.device, autocast: Autocast
) -> simple.Embed:
    """Gives each text the mean of its tokens in the last layer."""
    task, size = data.task, data.training.eval_batch_size
    tokenizer = load_tokenizer(prepared / TOKENIZER_FOLDER, "", False, task.trust_remote_code)
    body = network.build(None, {}, prepared / PRETRAINED_FOLDER, task, device).base_model
    body = (body.get_encoder() if body.config.is_encoder_decoder else body).to(device).eval()

    def means(pieces: list[Batch]) -> torch.Tensor:
        found = []
        for piece in pieces:
            with autocast():
                hidden = body(**piece.inputs).last_hidden_state.float()
            real = piece.inputs["attention_mask"][..., None]
            found.append((hidden * real).sum(dim=1) / real.sum(dim=1))
        return torch.cat(found).cpu()

    @torch.no_grad()
    def embed(texts: list[str]) -> np.ndarray:
        rows = Rows(encode_texts(tokenizer, [texts], task.max_length), task, device)
        order, memory = np.argsort(-rows.lengths, kind="stable"), MemoryLimit()
        batches = np.split(order, range(size, len(order), size))
        found = [memory.run(means, batch, rows) for batch in batches]
        return torch.cat(found).numpy()[np.argsort(order)]

    return embed
