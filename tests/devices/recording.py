"""A transformer that notes which process learns from how many rows, and can be made to go wrong."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

from tuneyard.models.transformer.model import TransformerModel


class Recording(TransformerModel):
    """Its settings, all optional:

    log: a folder for the notes.
    dropout: the rate, 0 by default.
    room: how many rows fit in rank 1's memory.
    fault: "exit" or "raise", which rank 1 does once, when it has learnt from `fault_after` batches.
    """

    def build(self, config):
        import torch

        rate = config.get("dropout", 0.0)
        network = self.pretrained(hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        log, learnt = config.get("log") and Path(config["log"]), []

        def watch(module, _, output):
            if not module.training:
                return
            if rank == 1 and len(output.logits) > config.get("room", 10**9):
                raise torch.OutOfMemoryError
            if rank == 1 and len(learnt) == config.get("fault_after"):
                _go_wrong(config["fault"], log / f"{config['fault']}.done")
            output.logits.register_hook(note)

        def note(gradient):
            if log and (rows := int(gradient.flatten(1).any(1).sum())):
                learnt.append(rows)
                with (log / f"{rank}.jsonl").open("a") as file:
                    print(json.dumps({"rows": rows, **_whereabouts()}), file=file)

        network.register_forward_hook(watch)
        return network


def _go_wrong(fault, done):
    if fault in ("exit", "raise") and not done.exists():
        done.touch()
        if fault == "exit":
            os._exit(1)
        raise ValueError("only this rank's rows are bad")


def _whereabouts():
    ray = sys.modules.get("ray")
    node = ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
    return {"pid": os.getpid(), "node": node, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


def notes(log, name):
    """For each rank, this fact about every pass that it learnt from."""
    found = defaultdict(list)
    for file in sorted(Path(log).glob("*.jsonl")):
        for line in file.read_text().splitlines():
            found[int(file.stem)].append(json.loads(line)[name])
    return dict(found)
