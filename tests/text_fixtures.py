"""Tiny random transformers and small labelled files, made without the network."""

import csv
import functools
import json
import random
import string
from pathlib import Path

import pytest

GOOD = ["good", "great", "fine"]
BAD = ["bad", "awful", "poor"]
PEOPLE = ["anna", "omar", "wei"]
PLACES = ["paris", "lima", "oslo"]
FILLER = ["the", "film", "was", "food", "very", "in", "and", "met", "it", "so"]


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    """Keeps the tests' tokens out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory) -> Path:
    """A BERT with no head that takes 32 tokens. It spells out the words that it does not know."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("tiny-bert")
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PEOPLE, *PLACES, *FILLER]
    tokens += [*letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer(vocab={token: at for at, token in enumerate(tokens)}).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=32,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_kin(tiny_model, tmp_path_factory):
    """Makes the folder of a model of any type, with `tiny_model`'s tokenizer and no dropout."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    @functools.cache
    def make(model_type: str, padding_side: str = "right") -> str:
        folder = tmp_path_factory.mktemp(model_type)
        tokenizer = AutoTokenizer.from_pretrained(tiny_model, padding_side=padding_side)
        tokenizer.save_pretrained(folder)
        special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
        config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **special)
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 64, "hidden_dim": 64, "pooler_hidden_size": 32}
        sizes |= {"initializer_range": 0.1, "classifier_dropout": 0.0}
        config.update(sizes | {name: 0.0 for name in config.to_dict() if "drop" in name})
        torch.manual_seed(0)
        AutoModel.from_config(config).save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture(scope="session")
def tiny_decoder(tmp_path_factory) -> Path:
    """A GPT-2 that takes 64 tokens. Like the real one, it has no pad token."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    folder = tmp_path_factory.mktemp("tiny-gpt2")
    words = " ".join(GOOD + BAD + PEOPLE + PLACES + FILLER)
    tokenizer = GPT2Tokenizer().train_new_from_iterator([words] * 2, 360, show_progress=False)
    tokenizer.save_pretrained(folder)
    end = tokenizer.eos_token_id
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=32,
        n_layer=1,
        n_head=2,
        n_positions=64,
        bos_token_id=end,
        eos_token_id=end,
    )
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def reviews_csv(tmp_path_factory) -> Path:
    """200 rows of text, reply, label and year. One word of the text decides the last two."""
    draw = random.Random(0)
    path = tmp_path_factory.mktemp("text") / "reviews.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "reply", "label", "year"])
        for row in range(200):
            words = [*draw.choices(FILLER, k=draw.randint(2, 9)), draw.choice([BAD, GOOD][row % 2])]
            draw.shuffle(words)
            reply = " ".join(draw.choices(FILLER, k=3))
            year = round(2000 + 10 * (row % 2) + draw.random(), 2)
            writer.writerow([" ".join(words), reply, ["sad", "happy"][row % 2], year])
    return path


@pytest.fixture(scope="session")
def topics_jsonl(tmp_path_factory) -> Path:
    """240 texts, each with a label for every kind of word that it holds: none to three."""
    draw, kinds = random.Random(0), {"praise": GOOD, "person": PEOPLE, "place": PLACES}
    path = tmp_path_factory.mktemp("text") / "topics.jsonl"
    with path.open("w") as file:
        for _ in range(240):
            labels = draw.sample(list(kinds), draw.randint(0, 3))
            words = draw.choices(FILLER, k=4) + [draw.choice(kinds[label]) for label in labels]
            draw.shuffle(words)
            print(json.dumps({"text": " ".join(words), "labels": labels}), file=file)
    return path


@pytest.fixture(scope="session")
def names_conll(tmp_path_factory) -> Path:
    """120 sentences in which people and places are tagged."""
    draw = random.Random(0)
    sentences = []
    for _ in range(120):
        lines = [f"{word}\tO" for word in draw.choices([*FILLER, "xyz"], k=draw.randint(2, 8))]
        lines += [f"{draw.choice(PEOPLE)}\tB-PER", f"{draw.choice(PLACES)}\tB-LOC"]
        draw.shuffle(lines)
        sentences.append("\n".join(lines))
    path = tmp_path_factory.mktemp("tokens") / "names.conll"
    path.write_text("\n\n".join(sentences) + "\n")
    return path


CHATML = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n"
    "{% if m['role'] == 'assistant' %}{% generation %}{{ m['content'] }}<|end|>{% endgeneration %}"
    "{% else %}{{ m['content'] }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
"""Only TRL reads the marks around what is generated."""


@pytest.fixture(scope="session")
def tiny_writers(tiny_decoder, tmp_path_factory) -> dict[str, Path]:
    """A plain GPT-2, a Llama whose turns end in another token than its texts, and a T5."""
    import torch
    import transformers

    folders = {name: tmp_path_factory.mktemp(name) for name in ("plain", "chat", "seq2seq")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_decoder)
    tokenizer.save_pretrained(folders["plain"])
    config = transformers.AutoConfig.from_pretrained(
        tiny_decoder, n_layer=2, n_positions=128, initializer_range=0.1
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folders["plain"])

    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folders["chat"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=2, initializer_range=0.2, **sizes, **ends
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folders["chat"])

    words = [f"▁{word}" for word in GOOD + BAD + PEOPLE + PLACES + FILLER]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *words, *string.ascii_letters, ":"]
    tokenizer = transformers.T5Tokenizer(vocab=[(one, -1.0) for one in pieces], extra_ids=0)
    tokenizer.save_pretrained(folders["seq2seq"])
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=len(tokenizer), decoder_start_token_id=0, feed_forward_proj="gated-gelu", **sizes
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folders["seq2seq"])
    return folders


def _exchange(draw):
    """The answer is where the person in the prompt lives."""
    person = draw.randrange(len(PEOPLE))
    prompt = " ".join([*draw.choices(FILLER, k=draw.randint(1, 3)), PEOPLE[person]])
    return prompt, " " + " ".join([*["very"] * person, "good in", PLACES[person]])


@pytest.fixture(scope="session")
def answers_jsonl(tmp_path_factory) -> Path:
    """200 rows of prompt and completion. Some prompts come several times."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("text") / "answers.jsonl"
    rows = (dict(zip(["prompt", "completion"], _exchange(draw), strict=True)) for _ in range(200))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def chats_jsonl(tmp_path_factory) -> Path:
    """120 chats of one or two exchanges. Every third has a system message."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("text") / "chats.jsonl"
    with path.open("w") as file:
        for row in range(120):
            chat = [("system", "so fine")] * (row % 3 == 0)
            for _ in range(1 + row % 2):
                chat += zip(["user", "assistant"], map(str.strip, _exchange(draw)), strict=True)
            messages = [{"role": role, "content": text} for role, text in chat]
            print(json.dumps({"messages": messages}), file=file)
    return path
