"""Folders for the server: models with seeded weights, and a tokenizer of made-up words."""

import json
import random
import string
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import tokenizers
import torch
from torch import nn

from bench.commands import clients
from bench.decoding import skeleton_of
from bench.paths import SKELETONS
from bench.skeletons import save_skeleton, save_with_weights, state_of
from bench.workloads.builders import BertShape
from bench.workloads.decoders import WithPast
from bench.workloads.kinds import Workload
from bench.workloads.table import DECODERS
from bench.workloads.weights import instantiate

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
CLS, SEP = 2, 3
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
TALKERS = {clients.NAME: clients.build} | {name: row.build for name, row in DECODERS.items()}


class Vocabulary:
    """Each word is one token. BERT's own steps find it, so that tokenising has its real cost."""

    def __init__(self, size: int) -> None:
        self._chance = random.Random(0)
        words = dict.fromkeys(SPECIAL)
        while len(words) < size:
            letters = self._chance.choices(string.ascii_lowercase, k=self._chance.randint(3, 7))
            words["".join(letters)] = None
        self._words = list(words)

    def draw(self, count: int) -> list[int]:
        return self._chance.choices(range(len(SPECIAL), len(self._words)), k=count)

    def text_of(self, tokens: Iterable[int]) -> str:
        return " ".join(self._words[token] for token in tokens)

    def save(self, folder: Path) -> None:
        ids = {word: token for token, word in enumerate(self._words)}
        tokenizer: Any = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = tokenizers.processors.BertProcessing(
            ("[SEP]", SEP), ("[CLS]", CLS)
        )
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        tokenizer.save(str(folder / "tokenizer.json"))


def encoder_skeleton(shape: BertShape) -> Path:
    if not (path := SKELETONS / f"embedder-{shape.layers}x{shape.width}.onnx").exists():
        model = shape.build().half().eval()
        sample = tuple(torch.ones(2, 8, dtype=torch.long) for _ in range(2))
        shapes = torch.export.ShapesCollection()
        for x in sample:
            shapes[x] = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                sample,
                input_names=["input_ids", "attention_mask"],
                output_names=["last_hidden_state"],
                dynamic_shapes=shapes.dynamic_shapes(model, sample),
                optimize=False,
                verbose=False,
            )
        save_skeleton(program, model, path)
    return path


def write_embedder(shape: BertShape, device: str, folder: Path) -> tuple[nn.Module, Vocabulary]:
    model, _ = instantiate(Workload(lambda: (shape.build(), ())), device)
    save_with_weights(onnx.load(encoder_skeleton(shape)), state_of(model), folder / "model.onnx")
    vocabulary = Vocabulary(shape.vocabulary)
    vocabulary.save(folder)
    return model, vocabulary


def write_talker(name: str, device: str, folder: Path) -> Vocabulary:
    model, _ = instantiate(Workload(lambda: (TALKERS[name](), ())), device)
    state = state_of(WithPast(model))
    save_with_weights(onnx.load(skeleton_of(name, TALKERS[name])), state, folder / "model.onnx")
    model.config.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    vocabulary = Vocabulary(model.config.vocab_size)
    vocabulary.save(folder)
    return vocabulary
