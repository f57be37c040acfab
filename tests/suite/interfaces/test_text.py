"""Between text and tokens. test_extras.py runs this again with the newest tokenizers."""

import json

import pytest
from graphkiln import _text

WORDS = ["<s>", "</s>", "<unk>", "▁a", "▁caf", "▁here", "<0xC3>", "<0xA9>", "<0xE2>", "<0x82>"]
WORDS += ["<0xAC>", "\ufffd"]


@pytest.fixture
def path(tmp_path):
    """As Llama's: it adds a BOS token, and spells rare characters in bytes."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    tokenizer = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 2,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "added_tokens": [{"id": i, "content": WORDS[i], "special": True} | flags for i in (0, 1)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize(
    ("text", "adds_special_tokens", "tokens"),
    [
        ("a caf here", True, [0, 3, 4, 5]),
        ("<s>a caf here", True, [0, 3, 4, 5]),
        ("<s><s>a", True, [0, 0, 3]),
        ("<s><s>a", False, [0, 0, 3]),
        ("a a", False, [3, 3]),
    ],
)
def test_a_prompt_is_whole_and_gets_no_second_bos(path, text, adds_special_tokens, tokens):
    assert _text.encode(path, text, adds_special_tokens) == tokens


@pytest.mark.parametrize(
    ("prompt", "tokens", "texts"),
    [
        ([0, 3], [4, 6, 7, 8, 9, 10, 5], [" caf", "", "é", "", "", "€", " here"]),
        ([0], [3, 3], ["a", " a"]),
        ([], [3, 3], ["a", " a"]),
        ([3, 4, 6], [7, 6, 7, 5], ["é", "", "é", " here"]),
        ([4, 6, 7, 8, 9], [10, 5], ["€", " here"]),
        ([3, 11], [5, 3], [" here", " a"]),
        ([3], [4, 1, 1, 99, 5], [" caf", "", "", "", " here"]),
        ([3], [6, 5], ["", "\ufffd here"]),
    ],
)
def test_each_token_adds_only_its_own_text(path, prompt, tokens, texts):
    continuation = _text.continuation(path, prompt, [])
    assert [continuation(token, True, False)[0] for token in tokens] == texts
