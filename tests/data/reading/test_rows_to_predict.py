"""Each row of a file to predict keeps its place, and nothing else becomes a row."""

import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import lines, read_chunks, read_table
from tuneyard.data.text.conll import read_sentences


def to_predict(path, wanted=(), **flags):
    return pd.concat(chunk.frame for chunk in read_chunks(path, ReadFlags(**flags), wanted))


@pytest.mark.parametrize(
    ("text", "first_cells"),
    [
        ("a,b,c\n,,\n1,2,x\n,,\n3,4,y\n,,\n\n\n", ["", "1", "", "3", ""]),
        ("a,b,c\n,,\n", [""]),
        ("a\tb\tc\n1\t2\tx\n\t\t\n\t\n3\t4\ty\n", ["1", "", "", "3"]),
        ("Sales\n\na,b,c\n1,2,x\n\n3,4,y\na,b,c\n5,6,z\n,,\nSource: us\n", ["1", "3", "5"]),
        ("a,b,c\n1,2,x\n,,\n3,4,y\n5,6,z\n,,\nAs of May,,\n,,\n", ["1", "", "3", "5"]),
        ("a,b,c\n1,2,x\n3,4,y\n,,\n,,dark red\n", ["1", "3", "", ""]),
        ("a,b,c\nParis,2,x\nRome,4,y\n,,\nNew York,,\n", ["Paris", "Rome", "", "New York"]),
        ("a,b,c\nann,2,x\nal,2,x\n,,\nbob marley jr,,\n", ["ann", "al", "", "bob marley jr"]),
        ("a,b,c\n,2,x\n,2,x\n,,\nbob marley jr,,\n", ["", "", "", "bob marley jr"]),
        ("a,b,c\n1,2,x\n2,2,x\n,,\n3 May 2020,,\n", ["1", "2", "", "3 May 2020"]),
        ("a,b,c\n1,2,x\n2,2,x\n,,\nBy us,,\nIn May,,\n", ["1", "2"]),
        ("text\n\ngood\n\n\ntext\nbad\n\n\n", ["", "good", "", "", "text", "bad"]),
        ('n\n1\n""\n\n', ["1", ""]),
        ("n\n\n1\n", ["", "1"]),
        ('n\r\r\n1\r\r\n""\r\r\n2\r\r\n', ["1", "", "2"]),
    ],
)
def test_text_rows_keep_their_places(tmp_path, text, first_cells):
    (tmp_path / "t.csv").write_bytes(text.encode())
    wanted = ["a", "b", "c"] if "a,b,c" in text else []
    assert to_predict(tmp_path / "t.csv", wanted).iloc[:, 0].tolist() == first_cells


def test_a_file_without_a_header_may_begin_with_an_empty_row(tmp_path):
    (tmp_path / "t.csv").write_text(",\n1,2\n3,4\n")
    assert to_predict(tmp_path / "t.csv", columns="a,b")["a"].tolist() == ["", "1", "3"]


def test_blank_lines_keep_their_places_wherever_the_blocks_end(tmp_path, monkeypatch):
    cells = [str(n) if n % 90 < 20 else "" for n in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["n", *cells, *[""] * 200]))
    monkeypatch.setattr(lines, "_BLOCK", 30)
    assert to_predict(tmp_path / "t.csv")["n"].tolist() == cells


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl", "parquet"])
def test_totals_and_empty_rows_keep_their_places_in_every_format(tmp_path, ending):
    frame = pd.DataFrame({"a": [None, 2, 3, None, 5, 10], "b": [None, 10, 20, None, 30, 60]})
    path = tmp_path / f"t.{ending}"
    if ending == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{ending.replace('xlsx', 'excel')}")(path, index=False)
    found = to_predict(path).apply(pd.to_numeric).astype(float)
    pd.testing.assert_frame_equal(found, frame)
    assert 10 not in pd.to_numeric(read_table(path, ReadFlags()).frame["a"]).dropna().tolist()


def test_one_line_of_json_is_one_row_whatever_it_holds(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"user": {"age": 3}, "shop": {"size": 4}}\n')
    assert to_predict(path, ["user.age"]).to_numpy().tolist() == [[3, 4]]
    path.write_text('{"tokens": ["to", "be"]}\n')
    assert read_sentences(path, ReadFlags(), predicting=True).frame["tokens"][0] == ["to", "be"]


def test_an_empty_sentence_keeps_its_place(tmp_path):
    (tmp_path / "t.csv").write_text("tokens\nto be\n\nor not\n")
    table = read_sentences(tmp_path / "t.csv", ReadFlags(), predicting=True)
    assert table.frame["tokens"].tolist() == ["to be", "", "or not"]
