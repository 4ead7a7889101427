"""What is refused before a model is looked for."""

import subprocess
import sys
from functools import partial

import pytest

from tuneyard.core.flags import TextFlags
from tuneyard.data.text.prepare import prepare_text
from tuneyard.errors import InputError

ROWS = "text,label\n" + "a good film,pos\na bad film,neg\n" * 5

prepare_tokens = partial(prepare_text, tags=True)


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """The error for these files and flags. Rows that pass fail on the absent model."""
    monkeypatch.chdir(tmp_path)

    def run(files, prepare=prepare_text, **flags):
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        flags = {"data": next(iter(files), None), "model_name_or_path": "./absent"} | flags
        with pytest.raises(InputError) as error:
            prepare(TextFlags(**flags), 0, tmp_path)
        return str(error.value)

    return run


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        (ROWS, {"label": "lable"}, 'no column "lable". Did you mean "label"?'),
        (ROWS + "so so,meh\n", {"labels": "neg,pos"}, 'a.csv line 12: the label "meh" is not in'),
        ("text,label\na b,0\nc d,2\n", {"labels": "neg,pos"}, 'line 3: the label "2" is not in'),
        ("text,label\na b,0\nc d,1\n", {"labels": "1,2"}, 'line 2: the label "0" is not in'),
        (ROWS + "fine,1\n", {"labels": "neg,pos"}, 'line 12: the label "1" is not in'),
        (ROWS, {"labels": "neg,pos,neg"}, "each label once"),
        (ROWS.replace("neg", "pos"), {}, 'is always "pos"'),
        (ROWS, {"task": "regression"}, 'line 2: "pos" in "label" is not a number'),
        (ROWS, {"first_sequence": "text", "label": "text"}, "different columns"),
        (ROWS, {"second_sequence": "text"}, "needs --first_sequence"),
        (ROWS, {"val_label": "y"}, "need --val"),
        (ROWS, {"dataset_name": "x/y"}, "not both"),
        ("a,b,y\n" + "one two three,four five six,x\n" * 3, {}, "Name it with --first_sequence"),
        ("text,a,b\n" + "one two three,x,y\n" * 3, {}, "Name it with --label"),
        (ROWS, {}, "--model_name_or_path: ./absent is not a folder"),
        (",review,mood\n" + "0,a good film,pos\n1,a bad film,neg\n" * 5, {}, "./absent is not"),
        (ROWS + "fine,Pos\n", {"labels": "neg,pos,Pos"}, "./absent is not a folder"),
    ],
)
def test_a_mistake_is_named(refusal, rows, flags, expected):
    assert expected in refusal({"a.csv": rows}, **flags)


def test_a_label_seen_only_in_validation_is_refused_with_its_set_and_line(refusal):
    files = {"a.csv": ROWS, "b.csv": ROWS + "so so,meh\n"}
    message = refusal(files, val={"en": "a.csv", "de": "b.csv"})
    assert 'b.csv (de) line 12: the label "meh" never occurs in a.csv' in message


def test_other_names_in_a_validation_file_point_to_the_flags(refusal):
    files = {"a.csv": ROWS, "b.csv": ROWS.replace("text", "body")}
    assert "--val_first_sequence" in refusal(files, val={"val": "b.csv"})


def test_a_test_file_may_have_the_training_names_in_another_case(refusal):
    files = {"a.csv": ROWS, "b.csv": ROWS.replace("text", "body"), "c.csv": "T" + ROWS[1:]}
    message = refusal(files, val={"val": "b.csv"}, val_first_sequence="body", test="c.csv")
    assert "./absent is not a folder" in message


def test_a_bad_tag_is_refused_with_the_line_of_its_word(refusal):
    content = "a\tO\nb\tB-PER\n\nc\tO\nd\tO\ne\tB-PRE\n"
    message = refusal({"a.conll": content}, prepare_tokens, labels="O,B-PER")
    assert 'a.conll line 6: the label "B-PRE"' in message


def test_words_and_tags_must_pair_up(refusal):
    content = '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a", "b"], "tags": ["O"]}\n'
    assert "line 2 has 2 words and 1 tags" in refusal({"a.jsonl": content}, prepare_tokens)
    assert "use the tokens space" in refusal({"a.jsonl": content}, first_sequence="tokens")


def test_a_table_with_a_word_in_each_row_is_not_taken_for_sentences(refusal):
    assert "single word" in refusal({"a.csv": "word,tag\nAnna,B-PER\nran,O\n"}, prepare_tokens)


def test_tags_before_words_are_not_read_the_wrong_way_round(refusal):
    files = {"a.conll": "B-PER\tAnna\nO\tran\n\n" * 5}
    assert "holds tags, not words" in refusal(files, prepare_tokens)
    assert "./absent" in refusal(files, prepare_tokens, columns="tags,tokens")


def test_tags_need_data(refusal):
    assert "Give --data" in refusal({}, prepare_tokens)


@pytest.mark.slow
def test_a_mistyped_column_is_answered_without_loading_torch(tmp_path):
    script = """
import sys
from tuneyard.data.text.prepare import InputError, TextFlags, prepare_text
from tuneyard.models.transformer import family, model
try:
    prepare_text(TextFlags(data="sample:sentiment", label="lable"), 0, None)
except InputError as error:
    print(error, {"torch", "transformers", "huggingface_hub"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith('Did you mean "label"? set()\n'), result.stderr
