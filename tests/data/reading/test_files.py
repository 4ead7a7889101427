import gzip
import os
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tuneyard.core.flags import ReadFlags
from tuneyard.data.columns import ColumnReader
from tuneyard.data.reading import (
    body,
    content_hash,
    formats,
    limits,
    lines,
    read_chunks,
    read_table,
    source,
)
from tuneyard.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ReadFlags(**flags))

    return read


def rows(table):
    return table.frame.to_numpy().tolist()


def test_cells_stay_as_written_and_know_their_line(read):
    table = read('Report\n\ncode,text\n007,"two\nlines"\n\nNA, x \ncode,text\n1.50,\n')
    assert rows(table) == [["007", "two\nlines"], ["NA", " x "], ["1.50", ""]]
    assert [table.where(at) for at in (0, 2)] == ["t.csv line 4", "t.csv line 9"]
    notes = "\n".join(table.notes)
    for skipped in ("1: skipped as a title", "6: skipped as empty", "8: skipped as a repeated"):
        assert f"t.csv line {skipped}" in notes


@pytest.mark.parametrize("separator", [",", "\t"])
def test_stray_quotes_in_prose_swallow_no_rows(read, separator):
    texts = ['" It opens', "plain", 'a "quoted" word', '"Great" film', '5" tall', '"never closed']
    table = read("".join(f"{text}{separator}1\n" for text in texts), columns="text,label")
    assert table.frame["text"].tolist() == texts


def test_stray_quotes_that_happen_to_pair_up_swallow_no_tabbed_rows(read):
    assert len(read('text\tlabel\n"opens\t1\nplain\t0\ncloses"\t1\n').frame) == 3


def test_one_column_of_prose_is_not_split_at_its_commas(read):
    texts = ["Good, I think", "Bad", "So, so", "Fine, yes, fine"]
    assert read("text\n" + "\n".join(texts)).frame["text"].tolist() == texts


def test_a_header_that_pandas_wrote_is_a_header(read):
    assert list(read(",0,1,2\n0,5,6,7\n1,8,9,3\n").frame) == ["unnamed_1", "0", "1", "2"]


def test_columns_keep_the_first_row_unless_it_is_a_header(read):
    assert rows(read("1, a\n2, b\n", columns="n,s")) == [["1", "a"], ["2", "b"]]
    assert read("S,N\na,1\n", columns="n,s").frame.to_dict("list") == {"s": ["a"], "n": ["1"]}
    renamed = read("x,y\n1,a\n", columns="n,s")
    assert rows(renamed) == [["1", "a"]] and "is a header" in renamed.notes[0]


def test_ragged_rows_are_padded_or_skipped_only_on_request(read):
    text = "a,b,c\n1,2,3\n4,5\n6,7,8\n"
    with pytest.raises(InputError, match="t.csv line 3 has 2 cells, not 3.*--ragged pad"):
        read(text)
    assert rows(read(text, ragged="pad"))[1] == ["4", "5", ""]
    skipped = read(text, ragged="skip")
    assert len(skipped.frame) == 2 and "line 3: skipped" in skipped.notes[0]


def test_totals_and_footnotes_are_skipped_with_a_note(read):
    table = read("a,b,c\nx,1,2\ny,2,3\nz,3,4\nTotal,6,9\n\nSource: the controller\n")
    assert table.frame["a"].tolist() == ["x", "y", "z"]
    assert any("line 5: skipped as a total" in note for note in table.notes)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("1,a\n2,b\n", "t.csv", "t.csv line 1 looks like data.*--columns"),
        ("good,pos\nbad,neg\nfine,pos\nnice,pos\n", "t.csv", "line 1 looks like data"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "t.csv", "line 3 has 3 cells, not 2.*--ragged skip"),
        ("", "t.csv", "t.csv is empty"),
        ("a,b\n", "t.csv", "t.csv has no rows"),
        (
            ("a,b\n" + "é,ü\n" * 40_000).encode() + b"\xff,1\n",
            "t.csv",
            "line 40002 is not valid UTF-8.*--encoding",
        ),
        (gzip.compress(b"a,b\n1,2\n" * 99)[:-9], "t.csv.gz", "t.csv.gz cannot be read"),
        ("a,b\n1,2\n", "t.parquet", "t.parquet cannot be read"),
        (b"PK\x03\x04 cut short", "t.xlsx", "t.xlsx cannot be read"),
        (b"\xd0\xcf\x11\xe0", "t.xls", "Save it as plain xlsx"),
        ('{"a": 1}\n{"a": \n', "t.jsonl", "t.jsonl line 2 is not valid JSON"),
        (pickle.dumps([1]), "t.pkl", "holds a list, not a pandas DataFrame"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_says_why(read, content, name, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("content", "flags", "flag"),
    [
        ("1,a\n2,b\n", {}, "columns"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "ragged"),
        ("a,b\n1,2\n", {"sep": "ab"}, "sep"),
        ("a,b\né,2\n", {"encoding": "ascii"}, "encoding"),
    ],
)
def test_a_refusal_carries_the_flag_that_mends_it(read, content, flags, flag):
    with pytest.raises(InputError) as refusal:
        read(content, **flags)
    assert refusal.value.flag == flag


def test_a_pickle_is_loaded_only_under_its_own_ending(read):
    content = pickle.dumps(pd.DataFrame({"a": [1, 2]}))
    assert rows(read(content, "data.p")) == [[1], [2]]
    with pytest.raises(InputError, match="not a text file"):
        read(content, "data.csv")


def test_other_scripts_in_old_encodings_are_read_with_a_note(read):
    words = ["Сегодня в городе хорошая погода", "Завтра будет дождь и сильный ветер"] * 5
    table = read(("text;n\n" + "".join(f"{word};1\n" for word in words)).encode("cp1251"))
    assert table.frame["text"].tolist() == words and "--encoding" in table.notes[0]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "ciudad España Logroño Málaga"),
        ("cp1254", "şehir İstanbul Şanlıurfa Muğla"),
        ("cp932", "駅名 東京 新宿 横浜"),
        ("cp949", "도시 서울 부산 대구"),
        ("gb18030", "城市 北京 上海 广州"),
    ],
)
def test_a_guessed_encoding_is_printed_and_named_when_a_column_is_missing(read, encoding, names):
    name, *cities = names.split()
    table = read((f"{name},n\n" + "".join(f"{city},1\n" for city in cities * 9)).encode(encoding))
    assert table.frame[name].tolist() == cities * 9 and encoding in table.notes[0]
    with pytest.raises(InputError, match=f"no column.*{encoding}.*--encoding"):
        table.column("town")


def one_column(words, encoding):
    return ("cell,n\n" + "".join(f"{word},1\n" for word in words.split()) * 9).encode(encoding)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "Łódź Białystok Częstochowa"),
        ("cp1250", "Plzeň Děčín Třebíč"),
        ("cp1250", "Győr Pécs Hódmezővásárhely"),
        ("cp1257", "Rīga Liepāja Jēkabpils"),
        ("cp1252", "£ £12 £700"),
        ("cp1252", "café thé eau"),
        ("cp1252", "São Zürich"),
        ("cp874", "ระยอง กรุงเทพ เชียงใหม่ ภูเก็ต"),
        ("big5", "臺北 高雄 臺中 新竹"),
    ],
)
def test_a_few_words_tell_the_code_page_and_the_note_shows_one(read, encoding, words):
    table = read(one_column(words, encoding))
    assert table.frame["cell"].tolist() == words.split() * 9
    assert f"read as {encoding}" in table.notes[0]
    assert f'gives "{words.split()[0]}". If that is wrong, set --encoding.' in table.notes[0]


@pytest.mark.parametrize("words", ["Nièvre", "½ ¼"])
def test_an_encoding_that_cannot_be_told_is_refused_and_not_misread(read, words):
    content = one_column(words, "cp1252")
    with pytest.raises(InputError, match="set --encoding.*cp1252"):
        read(content)
    assert read(content, encoding="cp1252").frame["cell"][0] == words.split()[0]


@pytest.mark.parametrize("offset", [199_998, 199_999])
def test_a_first_special_letter_at_the_end_of_the_sample_is_not_cut_in_two(read, offset):
    content = ("city,n\n" + "Bern,1\n" * 28_500).ljust(offset, "a") + "東,2\n"
    assert read(content.encode()).frame["city"].iloc[-1].endswith("a東")


def test_an_accent_far_into_a_file_settles_its_encoding(read):
    table = read(("city,n\n" + "Bern,1\n" * 40_000 + "Genève,2\nZürich,3\n").encode("cp1252"))
    assert table.frame["city"].tolist()[-2:] == ["Genève", "Zürich"]


@pytest.mark.parametrize(
    ("header", "wanted", "names"),
    [
        ("Who,Body,Body\nname,height,weight", [], ["name", "height", "weight"]),
        ("name,Before,After\n,kg,kg", ["After kg"], ["name", "Before kg", "After kg"]),
        ("name,height,weight\n,cm,kg", ["weight"], ["name", "height", "weight"]),
        ("Q1,Q2,Q3\nname,height,weight", ["weight"], ["name", "height", "weight"]),
        ("name,Body,\n,height,weight", ["name"], ["name", "height", "weight"]),
    ],
)
def test_two_header_rows_are_one_header(tmp_path, header, wanted, names):
    (tmp_path / "t.csv").write_text(f"{header}\nAl,170,71\nBo,181,95\nCy,165,58\n")
    table = read_table(tmp_path / "t.csv", ReadFlags(), wanted)
    assert list(table.frame) == names and table.where(0) == "t.csv line 3"


def test_a_first_row_of_words_is_not_taken_for_a_second_header(read):
    table = read("name,maths,art\nAl,absent,absent\nBo,71,95\nCy,65,58\nDi,80,62\n")
    assert table.frame["name"].tolist() == ["Al", "Bo", "Cy", "Di"]


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (limits, "ROWS", "limit of 2 rows"),
        (limits, "COLUMNS", "3 columns; the limit is 2"),
        (body, "CELL_CHARACTERS", "line 3 has a cell longer"),
        (lines, "LINE_CHARACTERS", "is longer than the limit"),
        (source, "UNPACKED_BYTES", "unpacks to more than"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(InputError, match=message):
        read(gzip.compress(b"a,b,c\n1,2,3\n4,5,long\n7,8,9\n"), "t.csv.gz")


def test_chunks_join_up_wherever_the_blocks_end(read, tmp_path, monkeypatch):
    texts = [f'"row\n\n{n}, ""x"""' if n % 50 > 40 else f"row {n}" for n in range(300)]
    whole = read("n,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    monkeypatch.setattr(formats, "CHUNK_ROWS", 7)
    for size in (101, 137, 250):
        monkeypatch.setattr(lines, "_BLOCK", size)
        chunks = list(read_chunks(tmp_path / "t.csv", ReadFlags()))
        assert max(len(chunk.frame) for chunk in chunks) == 7
        pd.testing.assert_frame_equal(pd.concat(chunk.frame for chunk in chunks), whole.frame)
        assert [line for chunk in chunks for line in chunk.lines] == whole.lines.tolist()


def test_typed_numbers_beside_text_keep_their_value_among_decimal_commas(read):
    table = read('{"a": 3.125, "b": "1,5"}\n{"a": "n/a", "b": "2,5"}\n', "t.jsonl")
    assert ColumnReader(table).numbers("a").values[0] == 3.125


@pytest.mark.parametrize(
    "text",
    [
        '"temp","busy"\n"7",23.5,1\n"3",18.25,0\n',
        '"temp" "busy"\n"a" 23.5 1\n"b" 18.25 0\n',
        '"temp";"busy"\n"1";23,5;1\n',
        "temp\tbusy\n" + "".join(f"gene{n}\t23.5\t1\n" for n in range(12)),
        "temp,busy\n" + "".join(f"{n},23.5,1\n" for n in range(1, 12)),
    ],
)
def test_row_names_of_r_are_a_column_of_their_own(read, text):
    table = read(text)
    assert list(table.frame) == ["unnamed_1", "temp", "busy"] and "row names" in table.notes[0]
    assert ColumnReader(table).numbers("temp").values[0] == 23.5


@pytest.mark.parametrize(
    "text", ["month,price\n" + "".join(f"{n},12,50\n" for n in range(1, 13)), "a,b\n1,2,5\n3,4,5\n"]
)
def test_a_stray_separator_in_each_row_makes_no_row_names(read, text):
    with pytest.raises(InputError):
        read(text)


def test_a_short_header_is_blamed_and_not_the_rows(read):
    with pytest.raises(InputError, match="the header has 2. Name every column"):
        read("a,b\n1,2,5\n1,4,5\n")


def test_mistyped_names_get_the_nearest_one(read, tmp_path):
    with pytest.raises(InputError, match='t.csv has no column "tmep". Did you mean "temp"'):
        read("temp,wind\n1,2\n").column("tmep")
    with pytest.raises(InputError, match='Did you mean "t.csv"'):
        read_table(tmp_path / "tt.csv", ReadFlags())
    with pytest.raises(InputError, match='Did you mean "weather"'):
        read_table("sample:wether", ReadFlags())


def test_the_hash_follows_the_content_not_the_path(read, tmp_path):
    read("a\n1\n", "one.csv")
    read("a\n2\n", "two.csv")
    shutil.copy(tmp_path / "one.csv", tmp_path / "copy.csv")
    one, two, copy = (content_hash(tmp_path / f"{name}.csv") for name in ("one", "two", "copy"))
    assert one == copy != two


@pytest.mark.skipif("TUNEYARD_TEST_DATA" not in os.environ, reason="needs TUNEYARD_TEST_DATA")
@pytest.mark.parametrize(
    ("name", "columns", "shape"),
    [
        ("wine_quality/winequality-red.csv", None, (1599, 12)),
        ("uci_sentiment/imdb_labelled.txt", "text,label", (1000, 2)),
        ("banking77/train.csv", None, (10003, 2)),
    ],
)
def test_published_files_give_all_their_rows(name, columns, shape):
    path = Path(os.environ["TUNEYARD_TEST_DATA"]) / name
    assert read_table(path, ReadFlags(columns=columns)).frame.shape == shape


@pytest.mark.parametrize(
    ("body", "noted"),
    [
        ('"Dear Sir,\nmy card is lost",a\n"Hi, Bob\n\nThanks",b\n', False),
        ('"opens,a\nplain,b\ncloses",a\n', True),
    ],
)
def test_a_cell_of_several_lines_gets_a_note_only_if_they_look_like_rows(read, body, noted):
    table = read("text,label\nfine,b\n" + body)
    assert [note[:25] for note in table.notes] == ["t.csv line 3: lines that "] * noted


def test_one_column_stays_whole_when_every_text_has_one_comma(read):
    texts = ["Hi, where is my card", "Thanks, that helped", "Ok, bye"]
    assert read("text\n" + "\n".join(texts)).frame["text"].tolist() == texts


def test_a_utf8_file_is_not_garbled_by_the_encoding_that_another_file_needs(read):
    table = read("town,n\nKraków,1\nŁódź,2\n".encode(), encoding="cp1250")
    assert table.frame["town"].tolist() == ["Kraków", "Łódź"]
    assert "in spite of --encoding" in table.notes[0]
