"""Searches that never ran, made up line by line, for what is said and drawn about them."""

from pathlib import Path

from support.simulation import make_spec
from tuneyard.decisions.records import Checkpoint, Committed, Ended, Exported, Issued, Started
from tuneyard.decisions.state import SearchState
from tuneyard.report.review import Review
from tuneyard.store.folder import SearchFolder


def journal(spec, trials, ended=True, **exported):
    """Each trial is (config, scores) or (config, scores, ending). An epoch takes one second."""
    records, now = [Started(at=1000)], 1000
    for number, (config, scores, *ending) in enumerate(trials):
        records.append(Issued(at=now, trial=number, config=config, seed=number))
        now += len(scores) + 0.5
        rows = [
            {"epoch": epoch} | (score if isinstance(score, dict) else {spec.metric: score})
            for epoch, score in enumerate(scores, 1)
        ]
        commit = Committed(at=now, trial=number, rows=rows, seconds=len(rows))
        commit.ending = ending[0] if ending else "stop"
        commit.checkpoint = Checkpoint(name=f"t{number}", epoch=len(rows), checksums={})
        records.append(commit)
    if ended and (winner := SearchState(spec, records).winner):
        best = {"trial": winner.number, "epoch": winner.best_epoch}
        records.append(Exported(at=now + 2, **best, **exported))
    return [*records, Ended(at=now + 2)] if ended else records


def review_of(trials, /, ended=True, exported=None, **fields):
    spec = make_spec(**fields)
    records = journal(spec, trials, ended, **exported or {})
    return Review(SearchFolder(Path("made up").absolute()), spec, records)


def stored(review, path):
    """The same search, in a real folder."""
    path.mkdir(parents=True)
    folder = SearchFolder(path)
    folder.write_spec(review.spec)
    writer = folder.journal_writer()
    for record in review.records:
        writer.append(record)
    writer.close()
    return folder
