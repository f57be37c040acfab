"""Continues a text, printing each token as it comes.

optimum-cli export onnx --model distilbert/distilgpt2 distilgpt2
python complete.py distilgpt2 "Once upon a time"
"""

import argparse

import graphkiln


def main() -> None:
    parser = argparse.ArgumentParser(description="Continues a text.")
    parser.add_argument("folder", help="an exported decoder")
    parser.add_argument("prompt")
    parser.add_argument("--temperature", type=float, default=0.8)
    options = parser.parse_args()

    tokens = graphkiln.generate(
        options.folder,
        options.prompt,
        max_new_tokens=64,
        temperature=options.temperature,
        top_p=0.95,
    )
    print(options.prompt, end="")
    for token in tokens:
        print(token.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
