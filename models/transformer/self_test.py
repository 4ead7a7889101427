"""For `doctor`: a tiny BERT, trained with every shortcut of this machine and with none."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from tuneyard.core.family import WorkerContext
from tuneyard.core.flags import TextFlags
from tuneyard.data.text.prepare import prepare_text
from tuneyard.models.agreement import PathRun, run_path
from tuneyard.models.transformer.trainer import TransformerTrainer

_ROWS = 800
_WORDS = [f"w{number}" for number in range(50)]
_CONFIG = {"lr": 1e-3, "batch_size": 32}


class _Plain(TransformerTrainer):
    """The whole model, step by step, with AdamW on every weight. The precision stays the same."""

    packs_words = False

    def _adopt(self, built: torch.nn.Module) -> None:
        self.network, self._dtype = built.to(self._device), self._best_dtype


def train_on_both_paths(folder: Path, gpus: float) -> tuple[PathRun, PathRun]:
    worker = WorkerContext(_prepared(folder), gpus=gpus)
    fast = _run(TransformerTrainer(worker), "CUDA graphs" if gpus else "the CPU's shortcuts")
    return fast, _run(_Plain(worker), "plain steps")


def _run(trainer: TransformerTrainer, name: str) -> PathRun:
    trainer.start(_CONFIG, seed=0, epochs=4)
    name = f"{name} in {trainer._dtype}".replace("torch.", "")
    return run_path(name, trainer.train_epoch, trainer._val_logits)


def _prepared(folder: Path) -> Path:
    model, data, prepared = folder / "bert", folder / "rows.csv", folder / "prepared"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained(model)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    BertModel(BertConfig(num_hidden_layers=2, **sizes, **no_dropout)).save_pretrained(model)
    random, labels = np.random.default_rng(0), np.arange(_ROWS) % 2
    texts = [" ".join(random.choice(_WORDS[at::2], random.integers(4, 40))) for at in labels]
    pd.DataFrame({"text": texts, "label": labels}).to_csv(data, index=False)
    prepared.mkdir()
    prepare_text(TextFlags(data=str(data), model_name_or_path=str(model)), 0, prepared, None)
    return prepared
