"""A data set from which training sets of several sizes are drawn, beside one set of test rows."""

import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np

from tuneyard.data.splits import split_rule
from tuneyard.data.text.examples import Examples, check_learnable, fingerprint, read_examples
from tuneyard.data.text.sources import Rows, Sources
from tuneyard.data.text.staged import OWN_COLUMNS
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags


@dataclass(frozen=True)
class Pool:
    examples: Examples
    """Its training rows are those to draw from, and it has no validation rows."""
    test: Rows
    test_origin: str
    flags: TextFlags
    seed: int
    identity: str
    """A hash of all that decides which rows each size gets. It ignores paths."""
    notes: list[str]

    def draw(self, size: int) -> dict[str, Rows]:
        """That many rows, split 90/10 into `train` and `val`. A larger size holds every smaller."""
        rows = self.examples.sources.train
        if size > len(rows):
            raise InputError(
                f"{size:,} is more than the {len(rows):,} rows that {rows.table.name} has to train "
                f"on (its {len(self.test):,} test rows are {self.test_origin})."
            )
        order = np.random.default_rng([self.seed, 3]).permutation(len(rows))
        drawn = Sources(rows.take(np.sort(order[:size])), {}, self.test)
        parts = replace(self.examples, sources=drawn).split(self.flags, self.seed)[0].sources
        check_learnable(parts.train, self.examples.targets(parts.train))
        return {"train": parts.train, "val": parts.val["val"]}


def read_pool(flags: TextFlags, seed: int) -> Pool:
    whole = read_examples(flags, tags=False)
    train, val, test = whole.sources.train, dict(whole.sources.val), whole.sources.test
    if taken := [name for name in train.columns.inputs if name in OWN_COLUMNS]:
        raise InputError(f'The text column of {train.table.name} is "{taken[0]}". Rename it.')
    origin = "from --test" if flags.test else "the data set's own"
    if test is None and val:
        name = next(iter(val))
        test, origin = val.pop(name), f'its split "{name}"'
    elif test is None:
        # Given any test rows, a split holds out one tenth alone.
        cut = replace(whole, sources=Sources(train, {}, train)).split(flags, seed)[0].sources
        train, test, origin = (
            cut.train,
            cut.val["val"],
            "a tenth, held out since no --test is given",
        )
    notes = [note for rows in whole.sources.all() for note in rows.table.notes]
    if val:
        notes.append(f"Each size validates on a tenth of its own rows, not on: {', '.join(val)}.")
    examples = replace(whole, sources=Sources(train, {}, test))
    identity = _identity(examples, flags.split, seed)
    return Pool(examples, test, origin, flags, seed, identity, list(dict.fromkeys(notes)))


def _identity(examples: Examples, split: str, seed: int) -> str:
    stems, train = examples.stems(), examples.sources.train
    inputs = {stem: rows.inputs() for stem, rows in stems.items()}
    targets = {stem: examples.targets(rows) for stem, rows in stems.items()}
    rule, column = split_rule(split)
    keys = train.cells(train.table.column(column)) if column else None
    content = fingerprint(inputs, targets, examples.labels)
    facts = [content, train.columns.inputs, train.columns.label, rule, keys, seed]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
