"""Embeds sentences with all-MiniLM-L6-v2, and shows how alike they are.

pip install huggingface_hub tokenizers
python embeddings.py "One sentence." "Another."
"""

import sys
from typing import Any

import graphkiln
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing dearer.",
]


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer: Any = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if tokenizers.__version__.startswith("0."):
        tokenizer.enable_padding()
    else:
        tokenizer.padding = tokenizers.Padding()
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def main(sentences: list[str]) -> None:
    program = graphkiln.compile(f"hf://{REPOSITORY}")
    inputs = tokenize(sentences)
    tokens = program.run(inputs)["last_hidden_state"]

    embeddings = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"Cosine similarities, computed on {program.target}:")
    for sentence, row in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{cosine:5.2f}" for cosine in row), "", sentence)


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
