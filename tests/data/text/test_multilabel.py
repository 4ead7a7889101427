import json

import pandas as pd
import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.data.text.examples import read_examples
from tuneyard.errors import InputError

LISTS = [["bug", "ui"], ["ui"], [], ["bug"], ["slow", "ui", "bug"], ["slow"]]
NAMES = ["bug", "slow", "ui"]
MATRIX = [[int(name in row) for name in NAMES] for row in LISTS]
TEXTS = [f"this is ticket {at}" for at in range(len(LISTS))]
SWITCHES = dict(zip(NAMES, zip(*MATRIX, strict=True), strict=True))
SEVERAL = {"task": "multilabel"}


def read(path, columns, **flags):
    frame = pd.DataFrame({"text": TEXTS, **columns})
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return read_examples(TextFlags(data=str(path), **flags), tags=False)


def test_label_columns_may_have_commas(tmp_path):
    columns = {"ui, web": SWITCHES["ui"], "bug": SWITCHES["bug"]}
    examples = read(tmp_path / "rows.csv", columns, label="ui, web,bug")
    assert examples.target.labels == ["bug", "ui, web"]


@pytest.mark.parametrize(
    ("ending", "columns", "flags"),
    [
        ("jsonl", {"tags": LISTS}, {}),
        ("parquet", {"tags": [row[::-1] for row in LISTS]}, {}),
        ("csv", {"tags": LISTS}, {}),
        ("csv", {"tags": [*map(json.dumps, LISTS)]}, {}),
        ("csv", {"tags": [f"[{', '.join(row)}]" for row in LISTS]}, {}),
        ("csv", {"tags": [", ".join(row) for row in LISTS]}, SEVERAL),
        ("csv", {"tags": ["bug|ui", "ui", "", "Bug", "slow;ui;bug;ui", "slow "]}, SEVERAL),
        ("jsonl", {"tags": MATRIX}, {"labels": NAMES}),
        ("jsonl", {"tags": [[NAMES.index(x) for x in row] for row in LISTS]}, {"labels": NAMES}),
        ("jsonl", {"tags": [row if any(row) else None for row in MATRIX]}, {"labels": NAMES}),
        ("csv", SWITCHES, SEVERAL),
        ("csv", SWITCHES | {"spare": 1}, {"label": "ui, bug,slow"}),
        ("parquet", {name: [*map(bool, each)] for name, each in SWITCHES.items()}, SEVERAL),
    ],
)
def test_every_layout_gives_the_same_targets(tmp_path, ending, columns, flags):
    path = tmp_path / f"a.{ending}"
    examples = read(path, columns, test=str(path), **flags)
    assert (examples.kind, examples.labels) == ("multilabel", NAMES)
    assert [examples.targets(rows).tolist() for rows in examples.sources.stems().values()] == [
        MATRIX
    ] * 2


@pytest.mark.parametrize(
    ("columns", "flags", "said"),
    [
        ({"tags": ["|".join(row) for row in LISTS]}, {}, "looks like several.*--task multilabel"),
        (SWITCHES, {}, "--task multilabel"),
        (SWITCHES | {"ui": range(6)}, {"label": "bug,ui"}, 'line 4: "ui" holds "2"'),
        (SWITCHES | {"ui": [1, 0, 0, 0, 1, "n/a"]}, SEVERAL, 'line 7: "ui" holds "n/a"'),
        ({"tags": LISTS}, {"labels": "bug,ui"}, 'line 6: the label "slow"'),
        ({"tags": [*MATRIX[:5], [0, 1]]}, {}, "line 7 has 2 values of 0 or 1 for 3 labels"),
        ({"tags": [["bug"], []] * 3}, {}, "has 1 different labels"),
    ],
)
def test_what_is_unclear_or_wrong_is_refused(tmp_path, columns, flags, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path / "a.csv", columns, **flags)


@pytest.mark.parametrize(
    ("cells", "flags"),
    [
        (["Paris, France", "Lyon, France", "France"], {}),
        (["[0, 10)", "[10, 20)", "[20-30]"], {}),
        (["[yes]", "[no]", "[not sure]"], {}),
        (["[0,10]", "[0,10]", "(10,20]"], {}),
        (["a", "b", "a,b"], {"task": "classification"}),
        (["a", "b", "a,b"], {"one_label": True}),
        (["['a']", "['b']", "['a', 'b']"], {"one_label": True}),
    ],
)
def test_a_class_may_have_a_separator_in_its_name(tmp_path, cells, flags):
    examples = read(tmp_path / "a.csv", {"label": cells * 2}, **flags)
    assert (examples.kind, set(examples.labels)) == ("classes", set(cells))
