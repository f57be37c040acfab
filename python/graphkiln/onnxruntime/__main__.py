"""Runs a Python program unchanged, with Graphkiln in the place of ONNX Runtime."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from graphkiln import InputError
from graphkiln.onnxruntime._install import SHADOW_FOLDER, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m graphkiln.onnxruntime", description=__doc__)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of graphkiln.compile() for every session, such as precision=fp16",
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("program", nargs=argparse.PARSER, metavar="SCRIPT")
    arguments = parser.parse_args()
    script = arguments.program[0]
    if not arguments.m and not Path(script).exists():
        parser.error(f"{script}: there is no such file")
    options: Any = dict(setting.partition("=")[::2] for setting in arguments.set)

    # As in Python, a script imports the modules beside it, and not those of the current folder.
    if not arguments.m and not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    try:
        install(**options)
    except InputError as error:
        parser.error(str(error))
    # Any Python that the program starts is part of it.
    folders = [SHADOW_FOLDER, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    sys.argv = arguments.program
    if arguments.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
