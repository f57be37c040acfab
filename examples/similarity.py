"""Embeds sentences with all-MiniLM-L6-v2 and shows their similarities, then verifies and times it.

Give your own sentences as arguments.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

DRIVER = Path(__file__).parents[1] / "build/bin/graphkiln"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing dearer.",
]


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def show_similarities(
    sentences: list[str], tokens: NDArray[np.float32], mask: NDArray[np.int64]
) -> None:
    embeddings = (tokens * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("\nCosine similarities:")
    for sentence, row in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in row), "", sentence)


def main(sentences: list[str], folder: Path) -> None:
    model, inputs = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenize(sentences)
    flags = []
    for name, array in inputs.items():
        np.save(folder / name, array)
        flags += ["--input", f"{name}={folder / name}.npy"]

    def graphkiln(command: str, *words: str) -> None:
        print("\n$ graphkiln", command, "model.onnx", *words, flush=True)
        if status := subprocess.call([str(DRIVER), command, model, *flags, *words]):
            sys.exit(status)

    graphkiln("run", "--outputs", str(folder))
    tokens = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "output_0.pb"))
    show_similarities(sentences, tokens, inputs["attention_mask"])
    graphkiln("verify", "--ref-use-double")
    graphkiln("perf")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:] or SENTENCES, Path(temporary))
