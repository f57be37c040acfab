"""Graphkiln's benchmarks. Run them from the root of the repository."""

import argparse
import importlib
import sys

from bench.arguments import UsageError

COMMANDS = {
    "run": "check and time workloads on a GPU, beside PyTorch",
    "draw": "do the same for architectures that a seed draws from timm and transformers",
    "sweep": "check and time hundreds of operators and short chains, to find the slow ones",
    "layers": "list the heavy layers of workloads, as cases for sweep",
    "compare": "compare two result files of run or zoo",
    "two-drivers": "time two builds of the driver in alternating turns",
    "export": "write the workloads as ONNX files, and time nothing",
    "cpu": "time the cpu target beside ONNX Runtime and OpenVINO",
    "decode": "time Llama's prefill and decoding, beside PyTorch",
    "clients": "time generation for many clients at once, beside transformers",
    "lookup": "time a chat model with prompt lookup and without",
    "experts": "time a mixture of experts and a hybrid with linear attention, whole and by layer",
    "zoo": "check and time a model of each family",
    "precision": "time int8 and FP8 beside float16",
    "mma-gemm": "time the GEMM of the cards that have no wgmma, beside Triton",
    "sizes": "time one compiled BERT at many input sizes",
    "padding": "time text encoders on padded batches, and what batch_invariant costs",
    "first-runs": "time the first run at each new input size",
    "calls": "time a call from Python, and the loading of a saved program",
    "serve": "time the server's start, its embeddings and its chat",
    "integrations": "time the ONNX Runtime provider and the torch.compile back end",
    "libraries": "time five libraries on ONNX Runtime and on graphkiln.onnxruntime",
    "scaling": "measure how compilation grows with the number of nodes",
    "tables": "rewrite the manual's tables and the README's headline from result files",
}


def main() -> int:
    chooser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    choices = chooser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        choices.add_parser(name, help=summary)
    name = chooser.parse_args(sys.argv[1:2]).command

    # Only the chosen command is imported: most need PyTorch, and some the Python package.
    command = importlib.import_module(f"bench.commands.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"{chooser.prog} {name}", description=command.__doc__)
    command.add_arguments(parser)
    try:
        return int(command.main(parser.parse_args(sys.argv[2:])))
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
