"""Making `import onnxruntime` give this package."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

from graphkiln import _core
from graphkiln._core import InputError
from graphkiln._options import Options, as_settings, make_request
from graphkiln.onnxruntime._providers import process_options

# The release whose interface this follows. Libraries compare it with what they need.
API_VERSION = "1.24.4"
# multiprocessing gives its children this process's sys.path, and none of its modules.
SHADOW_FOLDER = str(Path(__file__).parent / "_shadow")
_OPTIONS_VARIABLE = "GRAPHKILN_ONNXRUNTIME_OPTIONS"


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {API_VERSION}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(SHADOW_FOLDER, path)


class _Finder:
    """Some libraries take a package for absent unless importlib.metadata knows its version."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if getattr(context, "name", None) == "onnxruntime":
            yield _Distribution()


def _take_the_name() -> None:
    sys.modules["onnxruntime"] = sys.modules["graphkiln.onnxruntime"]
    sys.meta_path.insert(0, _Finder())


def install(**options: Unpack[Options]) -> None:
    """Makes `import onnxruntime` give this module, here and in the workers of multiprocessing.

    Args:
        options: As for compile(), for every session. They override what a library asks for.
    """
    make_request(options)
    present = sys.modules.get("onnxruntime")
    if present not in (None, sys.modules["graphkiln.onnxruntime"]):
        raise InputError(
            "ONNX Runtime has been imported already, and its users would go on running it; "
            "call install() before you import them"
        )
    for name, value in options.items():
        texts = as_settings(name, value)
        if texts:
            process_options[name] = texts if _core.option_named(name).is_list else texts[0]
    os.environ[_OPTIONS_VARIABLE] = json.dumps(process_options)
    if present is None:
        _take_the_name()
        sys.path.insert(0, SHADOW_FOLDER)
        print(f"Graphkiln {_core.version} stands in for onnxruntime", file=sys.stderr)


def install_in_child() -> None:
    process_options.update(json.loads(os.environ.get(_OPTIONS_VARIABLE, "{}")))
    _take_the_name()
