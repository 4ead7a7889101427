"""Reading and tokenising the rows of `generate`."""

import json

import numpy as np
import pandas as pd
import pytest

from tuneyard.core.flags import GenerateFlags, TextFlags
from tuneyard.data.text.examples import read_examples
from tuneyard.data.text.prepare import prepare_text
from tuneyard.data.text.prompts import Prompter
from tuneyard.data.text.task import TextData
from tuneyard.errors import InputError

HI = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TWICE = [*HI, {"role": "user", "content": "And?"}, {"role": "assistant", "content": "Bye"}]
PAIRS = pd.DataFrame(
    {
        "ask": [f"Tell me about number {row // 4}" for row in range(200)],
        "say": [f"It is the way of saying {row}" for row in range(200)],
        "shop": [row % 7 for row in range(200)],
        "day": range(200),
    }
)


def saved(rows, name="rows.jsonl"):
    frame = pd.DataFrame(rows)
    if name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True)
    else:
        getattr(frame, f"to_{name.partition('.')[2]}")(name, index=False)
    return name


def train_rows(rows, name="rows.jsonl", **flags):
    return read_examples(GenerateFlags(data=saved(rows, name), **flags), False).sources.train


@pytest.mark.parametrize("split", ["auto", "random", "group:shop", "time:day"])
def test_rows_with_one_prompt_stay_on_one_side(split):
    rows = PAIRS.assign(shop=PAIRS.index // 10, day=(PAIRS.index * 37) % 200)
    rows.loc[::4, "ask"] = rows["ask"].str.upper()
    flags = GenerateFlags(data=saved(rows), prompt="ask", response="say", split=split)
    parts = read_examples(flags, False).split(flags, 0).sources.stems().values()
    prompts = [{prompt.lower() for prompt in part.inputs()[0]} for part in parts]
    assert len(prompts) == 3 and all(prompts) and sum(map(len, prompts)) == 50


def test_a_prompt_that_groups_share_puts_no_group_on_two_sides():
    rows = PAIRS.assign(shop=PAIRS.index // 20)
    rows.loc[::20, "ask"] = "Hello"
    flags = GenerateFlags(data=saved(rows), prompt="ask", response="say", split="group:shop")
    examples = read_examples(flags, False).split(flags, 0)
    frames = [part.table.frame for part in examples.sources.stems().values()]
    assert sum(frame["shop"].nunique() for frame in frames) == 10
    assert sum(frame["ask"].nunique() for frame in frames) == 51
    assert f"; {200 - sum(map(len, frames))} that this parts from" in examples.description


def test_a_repeated_prompt_brings_no_later_row_into_training():
    rows = PAIRS.assign(ask=PAIRS["ask"].where(PAIRS.index % 10 > 0, "Asked all along"))
    flags = GenerateFlags(data=saved(rows), prompt="ask", response="say", split="time:day")
    examples = read_examples(flags, False).split(flags, 0)
    train, val, test = (
        part.table.frame["day"].astype(int) for part in examples.sources.stems().values()
    )
    assert train.max() < val.min() and val.max() < test.min()
    assert sorted(train) == [*range(val.min())]
    lost = 200 - len(train) - len(val) - len(test)
    assert lost and f"; {lost} that this parts from their period" in examples.description


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_chat_reads_alike_in_any_format(name):
    rows = train_rows({"id": [1, 2, 3], "messages": [HI, TWICE, TWICE[:3]]}, name)
    assert [*map(json.loads, rows.inputs()[0])] == [HI[:1], TWICE[:3], HI[:1]]
    assert rows.labels() == ["Hello", "Bye", "Hello"]


def test_chats_read_from_the_csv_that_datasets_writes():
    chat = [HI[0] | {"content": "It's {a} {b}"}, HI[1]]
    rows = train_rows({"messages": [np.array(chat), np.array(TWICE)]}, "rows.csv")
    assert [*map(json.loads, rows.inputs()[0])] == [chat[:1], TWICE[:3]]


def test_sharegpts_names_are_understood():
    chat = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    assert json.loads(train_rows({"conversations": [chat]}).inputs()[0][0]) == HI[:1]


def test_rows_with_nothing_to_learn_are_left_out_with_a_note():
    rows = train_rows({"prompt": ["a", "", "c", "d"], "response": ["1", "2", " ", "NA"]}, "r.csv")
    assert rows.labels() == ["1", "NA"] and len(rows.table.notes) == 2


@pytest.mark.parametrize(
    ("rows", "flags", "said"),
    [
        (PAIRS, {}, "holds the responses. Name it with --response"),
        (PAIRS, {"response": "say"}, "holds the prompts. Name it with --prompt"),
        ({"instruction": ["a"], "context": "b", "response": "c"}, {}, "instruction,context"),
        ({"prompt": ["a"], "response": [["b", "c"]]}, {}, "each response a row of its own"),
        (PAIRS, {"prompt": "ask", "response": "ask"}, "different columns"),
        (PAIRS, {"messages": "ask", "prompt": "ask"}, "not both"),
        (PAIRS, {"messages": "ask"}, "No row of rows.jsonl has"),
        ({"prompt": [HI[:1]], "completion": [HI[1:]]}, {}, "name that with --messages"),
        ({"messages": [HI, [HI[0] | {"role": "tool"}]]}, {}, 'line 2.*the role "tool"'),
        ({"messages": [[HI[0], HI[1] | {"weight": 0}]]}, {}, '"weight", which would not be'),
        ({"messages": [[HI[0] | {"content": [1]}]]}, {}, "content is not one text"),
    ],
)
def test_unclear_rows_are_refused(rows, flags, said):
    with pytest.raises(InputError, match=said):
        train_rows(rows, **flags)


@pytest.mark.parametrize(
    ("rows", "flags", "fix"),
    [
        (PAIRS[["ask", "say"]], {}, "--response say"),
        (PAIRS, {"first_sequence": "ask", "label": "say"}, "--response say"),
        (
            {"question": PAIRS["ask"], "answer": PAIRS["day"].map("a{}".format)},
            {},
            "--response answer",
        ),
        ({"prompt": PAIRS["ask"], "completion": PAIRS["say"], "shop": 1}, {}, "--response comp"),
        ({"messages": [HI, TWICE]}, {}, "--messages messages"),
    ],
)
def test_text_sends_responses_to_generate(rows, flags, fix):
    with pytest.raises(InputError, match=f"use the generate space: .*{fix}"):
        read_examples(TextFlags(data=saved(rows), **flags), False)


def test_text_still_takes_long_labels_and_pairs():
    labels = [f"all about topic {row % 9}" for row in range(200)]
    pair = {"premise": PAIRS["ask"], "hypothesis": PAIRS["say"], "label": labels}
    assert len(read_examples(TextFlags(data=saved(pair)), False).labels) == 9
    insisted = TextFlags(
        data=saved(PAIRS), first_sequence="ask", label="say", task="classification"
    )
    assert len(read_examples(insisted, False).labels) == 200


def test_text_takes_many_classes_and_small_numbers_and_knows_joined_labels():
    many = [f"all about topic {row % 1999}" for row in range(8000)]
    rows = {"text": [f"Tell me about {row}" for row in range(8000)], "label": many}
    assert len(read_examples(TextFlags(data=saved(rows)), False).labels) == 1999
    rows = {"text": PAIRS["ask"], "output": [f"{row + 1}e-07" for row in range(200)]}
    assert read_examples(TextFlags(data=saved(rows, "r.csv")), False).kind == "number"
    joined = [", ".join(f"tag{bit}" for bit in range(8) if row >> bit & 1) for row in range(1, 201)]
    with pytest.raises(InputError, match="Add --task multilabel"):
        read_examples(TextFlags(data=saved({"text": PAIRS["ask"], "label": joined})), False)


@pytest.fixture
def tokenizer(tiny_writers):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_writers["chat"])


def learnt(tokenizer, sequences):
    """The text of each sequence's answered tokens."""
    ids, marks = (np.split(x, sequences.offsets[1:]) for x in (sequences.ids, sequences.answered))
    return [tokenizer.decode(one[kept]) for one, kept in zip(ids, marks, strict=True)]


@pytest.mark.slow
def test_a_chat_is_one_sequence_unless_the_template_rewrites_earlier_turns(tokenizer):
    def encoded():
        return Prompter(tokenizer, True, None, 200).encode([json.dumps(TWICE[:3])], ["Bye"])

    assert learnt(tokenizer, encoded()) == ["Hello<|end|>Bye<|end|>"]
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{% generation %}", "{% generation %}{{ '(thought)' if loop.last }}"
    )
    assert learnt(tokenizer, encoded()) == ["(thought)Hello<|end|>", "(thought)Bye<|end|>"]
    assert encoded().rows.tolist() == [0, 0]


TURNS = "{% for m in messages %}<|start|>{{ m.role }}:{{ CONTENT }}<|end|> {% endfor %}"
ASKS = "{{ '<|start|>assistant:' if add_generation_prompt }}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "after", "sequences"),
    [
        pytest.param(
            "m.content", ASKS + "{{ eos_token * (not add_generation_prompt) }}", 1, id="Phi"
        ),
        pytest.param("m.content", "<|start|>assistant:", 1, id="always asks"),
        pytest.param("m.content", ASKS + "{{ '(think)' * add_generation_prompt }}", 2, id="R1"),
        pytest.param("m.content.split('</think>')[-1]", ASKS, 2, id="drops reasoning"),
    ],
)
def test_a_reply_is_learnt_whole_and_only_up_to_its_end(tokenizer, content, after, sequences):
    tokenizer.chat_template = TURNS.replace("CONTENT", content) + after
    chat = [HI[0], HI[1] | {"content": "so</think>fine"}, HI[0]]
    prompter = Prompter(tokenizer, True, None, 200)
    texts = learnt(tokenizer, prompter.encode([json.dumps(chat)], ["end"]))
    assert "".join(texts) == "so</think>fine<|end|>end<|end|>" and len(texts) == sequences
    ends = tokenizer.convert_ids_to_tokens(prompter.writing().end_tokens)
    assert set(ends) == {"<|end|>", tokenizer.eos_token}


@pytest.mark.slow
def test_a_decoders_response_ends_even_if_the_tokenizer_adds_no_end(tokenizer):
    tokenizer.chat_template = None
    prompter = Prompter(tokenizer, False, 0, 200)
    assert learnt(tokenizer, prompter.encode(["Hi"], ["Bye"])) == ["Bye" + tokenizer.eos_token]
    assert prompter.writing().end_tokens == [tokenizer.eos_token_id]


@pytest.mark.slow
def test_responses_that_the_tokenizer_cannot_spell_are_counted_or_refused(tiny_writers, tmp_path):
    def prepared(*responses):
        data = saved({"prompt": ["a", "b", "c"], "response": responses})
        model = str(tiny_writers["seq2seq"])
        (folder := tmp_path / responses[1]).mkdir()
        flags = GenerateFlags(data=data, val={"val": data}, model_name_or_path=model)
        return prepare_text(flags, 0, folder)

    assert "characters of 2 responses" in " ".join(prepared("{a}", "so\n fine", "c").warnings)
    with pytest.raises(InputError, match="no tokens for some characters of 4 responses"):
        prepared("{a}", "日本", "c")


@pytest.mark.slow
def test_a_long_row_loses_its_prompts_middle_and_a_cut_response_is_told(tiny_writers, tmp_path):
    from transformers import AutoTokenizer

    rows = {"instruction": ["anna" + " so" * 40 + " oslo", "wei"], "input": ["", "lima"]}
    rows["output"] = [" good" * 10, " bad" * 60]
    data, model = saved(rows), tiny_writers["plain"]
    given = {"data": data, "val": {"val": data}, "prompt": "instruction,input", "max_length": 40}
    (folder := tmp_path / "prepared").mkdir()
    prepared = prepare_text(GenerateFlags(model_name_or_path=str(model), **given), 0, folder)

    sequences, tokenizer = (
        TextData.read(folder).train.sequences,
        AutoTokenizer.from_pretrained(model),
    )
    first, second = map(tokenizer.decode, np.split(sequences.ids, sequences.offsets[1:]))
    assert first.startswith("anna so") and first.endswith(" oslo" + " good" * 10 + "<|endoftext|>")
    assert second.startswith("wei\n") and second.endswith(" bad")
    said = " ".join(prepared.warnings)
    assert "the middle of their prompts" in said and "Responses too long for 40 tokens: 2" in said
