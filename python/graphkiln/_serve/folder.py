"""The files of a model, as exporters and sentence-transformers lay them out."""

import json
from pathlib import Path
from typing import Any

from graphkiln._core import InputError

USUAL_NAMES = ("decoder_model_merged.onnx", "decoder_with_past_model.onnx", "model.onnx")


def model_file_in(folder: Path) -> Path:
    """One with a usual name, or else the only one."""
    files = [*sorted(folder.glob("*.onnx")), *sorted(folder.glob("onnx/*.onnx"))]
    usual = [place / name for place in (folder, folder / "onnx") for name in USUAL_NAMES]
    if found := next((file for file in usual if file in files), None):
        return found
    if len(files) == 1:
        return files[0]
    if files:
        names = [str(file.relative_to(folder)) for file in files]
        raise InputError(f"{folder} holds several models; give the path of one of {names}")
    raise InputError(
        f"{folder} holds no ONNX file; this exports one: "
        f"optimum-cli export onnx --model {folder} {folder / 'onnx'}"
    )


class ModelFolder:
    """`path` is a model's file, or its folder."""

    def __init__(self, path: Path) -> None:
        self.file = model_file_in(path) if path.is_dir() else path
        own = self.file.parent
        self._places = [own, own.parent] if own.name == "onnx" else [own]

    def find(self, name: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"'{name}' leads out of the model's folder")
        return next((place / name for place in self._places if (place / name).is_file()), None)

    def read(self, name: str, kind: type = dict) -> Any:
        """A file of JSON. Where there is none, the result is empty."""
        if not (path := self.find(name)):
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, kind):
            raise InputError(f"{path} must hold a {kind.__name__}")
        return content
