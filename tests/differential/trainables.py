"""The trainables that several scripts share. None of them takes any time to train."""

import tempfile
from pathlib import Path

from ray import tune

MESSAGE = "the gradient exploded"


def grid(*values):
    return tune.grid_search(list(values))


def curves(*scores):
    """A space for `follow_curve`: one trial for each list of scores."""
    return {"curve": grid(*scores)}


def follow_curve(config):
    for score in config["curve"]:
        tune.report({"score": score})


def follow_curve_and_save(config):
    for epoch, score in enumerate(config["curve"], 1):
        report_and_save({"score": score}, epoch)


def add_up(config):
    """Reports once: the sum of the config's numbers."""
    tune.report({"score": sum(v for v in config.values() if isinstance(v, int | float))})


def report_and_save(metrics, state):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.txt").write_text(str(state))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def saved_state():
    """The text that `report_and_save` put in the checkpoint from which this trial starts."""
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            return Path(folder, "state.txt").read_text()
    return None


def raise_error():
    raise ValueError(MESSAGE)


def flaky(folder, failures=1, save=True, fail=raise_error):
    """A function of four epochs. Its first `failures` tries fail at epoch `config["fail_at"]`.

    It counts its failures in `folder`.
    """
    folder = Path(tempfile.mkdtemp(dir=folder))

    def train(config):
        start = int(saved_state() or 0)
        for epoch in range(start + 1, 5):
            failed = len(list(folder.iterdir()))
            if epoch == config["fail_at"] and failed < failures:
                (folder / str(failed)).touch()
                fail()
            metrics = {"score": epoch * 10 + config["fail_at"], "start": start}
            if save:
                report_and_save(metrics, epoch)
            else:
                tune.report(metrics)

    return train


class Counter(tune.Trainable):
    """Adds `config["rate"]` to its score at each step, and saves a dict."""

    def setup(self, config):
        self.total = 0

    def step(self):
        self.total += self.config["rate"]
        return {"score": self.total}

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def reset_config(self, new_config):
        self.total = 0
        return True
