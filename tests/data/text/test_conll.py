import gzip
import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.text.columns import lists_of
from tuneyard.data.text.conll import read_sentences
from tuneyard.errors import InputError

WORDS = [["#", "Zoë", '"', "NA"], ["#tag", "007"]]
TAGS = [["O", "B-PER", "O", "B-LOC"], ["O", "O"]]
PLAIN = '#\tO\nZoë\tB-PER\n"\tO\nNA\tB-LOC\n\n#tag\tO\n007\tO\n'
JSONL = "\n".join(json.dumps({"tokens": w, "tags": t}) for w, t in zip(WORDS, TAGS, strict=True))


def read(tmp_path, content, name="words.conll", **flags):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_sentences(path, ReadFlags(**flags))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\t", " "),
        PLAIN.replace("\t", " X  "),
        PLAIN.replace("\n\n", "\n\t\n\n"),
        PLAIN.replace("\n", " \r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        gzip.compress(PLAIN.encode(), mtime=0),
        "-DOCSTART- -X- O\n\n" + PLAIN,
        "# sent_id = 1\n" + PLAIN.replace("\n\n", "\n\n# id 2 of the corpus\n"),
        "tokens\ttags\n" + PLAIN,
        PLAIN.replace("\t", ";"),
        re.sub(r"[^\t\n]+", lambda cell: '"' + cell[0].replace('"', '""') + '"', PLAIN),
        JSONL,
        '0\t#\tO\n1\tZoë\tB-PER\n2\t"\tO\n3\tNA\tB-LOC\n\n0\t#tag\tO\n1\t007\tO\n',
        "# id 5f3a\tdomain=en\n" + PLAIN.replace("\t", " _ _ "),
        'tokens\ttags\n# Zoë " NA\tO B-PER O B-LOC\n#tag 007\tO O\n',
    ],
    ids=range(17),
)
def test_every_layout_gives_the_same_sentences(tmp_path, content):
    frame = read(tmp_path, content).frame
    assert (lists_of(frame["tokens"]), lists_of(frame["tags"])) == (WORDS, TAGS)


def test_a_word_between_tabs_may_hold_a_space(tmp_path):
    assert read(tmp_path, "New York\tB-LOC\nis\tO\n").frame["tokens"][0] == ["New York", "is"]


def test_columns_names_the_columns_between(tmp_path):
    frame = read(tmp_path, "Anna NNP B-PER\nran VBD O\n", columns="word,pos,ner").frame
    assert frame["pos"][0] == ["NNP", "VBD"]


def test_conllu_ranges_are_not_words(tmp_path):
    rows = [("1-2", "del", "_"), ("1", "de", "ADP"), ("2", "el", "DET")]
    lines = [f"{number}\t{word}\t_\t{tag}" + "\t_" * 6 for number, word, tag in rows]
    frame = read(tmp_path, "\n".join(["# text = del", *lines])).frame
    assert (frame["form"][0], frame["upos"][0]) == (["de", "el"], ["ADP", "DET"])


def test_cells_of_a_csv_may_be_lists_or_spaced_words(tmp_path):
    table = read(tmp_path, "tokens,tags\n\"['a', 'b']\",O B-X\n", name="words.csv")
    assert lists_of(table.frame["tokens"]) == [["a", "b"]]
    assert lists_of(table.frame["tags"]) == [["O", "B-X"]]


def test_a_word_without_a_tag_is_refused_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r'words.conll line 4 has 1 column.*"NA"'):
        read(tmp_path, PLAIN.replace("NA\tB-LOC", "NA"))


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no words"):
        read(tmp_path, "\n\n")


@pytest.mark.skipif("TUNEYARD_TEST_DATA" not in os.environ, reason="needs TUNEYARD_TEST_DATA")
def test_wnut17_has_its_published_size():
    path = Path(os.environ["TUNEYARD_TEST_DATA"], "wnut17", "train.conll")
    sentences = read_sentences(path, ReadFlags()).frame["tokens"]
    assert (len(sentences), sum(map(len, sentences))) == (3394, 62730)


def test_lists_that_numpy_printed_are_read_item_by_item():
    words = ["EU", "it's", '"', ",", "a b", "\\"] * 9
    cells = pd.Series([str(np.array(words, dtype=object)), str(np.array([3, 0, 10]))])
    assert lists_of(cells) == [words, ["3", "0", "10"]]


def test_a_damaged_archive_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path, gzip.compress(PLAIN.encode())[:10] + b"\xff" * 40)
