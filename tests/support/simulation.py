"""Runs the ledger against a pretend worker, with no Ray cluster, in milliseconds."""

import random
from contextlib import closing

from tuneyard.core.domains import Choice, Range
from tuneyard.core.family import MANIFEST
from tuneyard.engine.job import Report
from tuneyard.engine.plan import settle_shortlist
from tuneyard.search.controller import Controller, RepeatLedger
from tuneyard.search.records import Committed, Exported
from tuneyard.search.selection import judge
from tuneyard.spec.search_spec import Code, SearchSpec
from tuneyard.store import storage
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder

RANGES = {"x": Range(low=0, high=1), "width": Choice(values=[[1], [2], [2, 2]])}


def make_spec(**fields):
    usual = {"id": "0", "space": "s", "code": Code(trainable="m:T"), "params": RANGES}
    usual |= {"metric": "val_loss", "schedule": "asha", "sampler": "random", "trials": 12}
    return SearchSpec(**usual | {"stop": 9} | fields)


def make_folder(path, **fields):
    storage.make_folder(path)
    folder = SearchFolder(path)
    folder.write_spec(make_spec(**fields))
    return folder


def bowl(ticket, epoch):
    noise = random.Random(f"{ticket.seed}/{epoch}").random()
    return (ticket.config["x"] - 0.3) ** 2 + 1 / epoch + 0.05 * noise


def stretch(folder, spec, ticket, epoch, score):
    """What a worker reports next: at most two epochs, and never past a rung."""
    for part in ("best", "last") if ticket.task == "train" else ("best",):
        if ticket.checkpoint and (ticket.task == "export" or epoch == ticket.checkpoint.epoch):
            try:
                with folder.checkpoints.open(ticket.checkpoint, part):
                    pass
            except DamagedCheckpoint:
                return Report(damaged=ticket.checkpoint)
    if ticket.task == "export":
        with folder.new_best() as best:
            (best / MANIFEST).write_text("{}")
            (best / "weights").write_text(str(ticket.key))
        return Report(exported=Exported(trial=ticket.trial, epoch=ticket.best_epoch))
    commit = Committed(trial=ticket.trial, rows=[])
    while not commit.rows or not (epoch % 2 == 0 or epoch in spec.rungs or commit.ending):
        epoch += 1
        try:
            commit.rows.append({"epoch": epoch, "val_loss": score(ticket, epoch)})
        except ValueError as error:
            commit.ending, commit.error = "failed", str(error)
            return Report(epochs=commit)
        commit.ending = "stop" if epoch >= ticket.stop else None
        if commit.rows[-1]["val_loss"] is None:
            commit.ending = "diverged"
            return Report(epochs=commit)

    def fill(path):
        (path / "weights").write_text(f"{ticket.key} {epoch}")

    commit.checkpoint = folder.checkpoints.write(
        ticket.key, epoch, {"best": fill, "last": fill}, {}
    )
    return Report(epochs=commit)


def simulate(folder, score=bowl, reports=None, workers=1, warnings=None):
    """Runs the search, or abandons it after so many reports. Returns the epochs that it ran."""
    ledger = Controller(folder, ([] if warnings is None else warnings).append)
    return _work_through(ledger, score, reports, workers)


def simulate_confirm(folder, score=bowl, top=None, seeds=None, reports=None, workers=1):
    """The same for a confirmation."""
    listed, _ = settle_shortlist(folder.read_state(), top, seeds)
    return _work_through(RepeatLedger(folder, [].append, listed, judge), score, reports, workers)


def _work_through(ledger, score, reports, workers):
    ran, folder = 0, ledger.folder
    with closing(ledger):
        ledger.begin([])
        while True:
            while len(ledger.out) < workers and ledger.next_ticket():
                pass
            if not ledger.out:
                ledger.finish()
                return ran
            for key, ticket in list(ledger.out.items()):
                report = stretch(folder, ledger.spec, ticket, ledger.state.find(key).epoch, score)
                if reports == 0:
                    return ran  # Killed with a checkpoint on disk that the journal does not name.
                reports = None if reports is None else reports - 1
                ran += len(report.epochs.rows) if report.epochs else 0
                ledger.receive(key, report)


def outcome(folder):
    """All that must not depend on interruptions."""
    state = folder.read_state()
    trials = [(t.number, t.config, t.seed, t.history, t.ending) for t in state.trials.values()]
    return trials, (state.export.trial, state.export.epoch)


def checkpoint_names(folder):
    return sorted(path.name for path in folder.checkpoints.folder.iterdir())
