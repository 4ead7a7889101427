"""Transformers with and without LoRA, logging each epoch that begins."""

from pathlib import Path

from ray import tune

from tuneyard import SearchSpace, TransformerTrainable


class CountedText(TransformerTrainable):
    def step(self):
        with Path(self.config["log"]).open("a") as log:
            log.write(f"{self.trial_id} {self.iteration + 1}\n")
        return super().step()


SPACE = SearchSpace(
    trainable=CountedText,
    params={"lora": tune.grid_search([2, 0]), "batch_size": 32, "log": ""},
    class_weight="balanced",
    dashboard=False,
)
