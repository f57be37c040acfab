"""Models by name: hf://OWNER/NAME[@REVISION][/PATH], on Hugging Face's hub."""

import contextlib
import json
import logging
import posixpath
import re
import shlex
import tempfile
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar

from graphkiln import _core
from graphkiln._core import InputError, SystemFailure
from graphkiln._extras import require

Model = TypeVar("Model")

# A revision such as refs/pr/1 has slashes of its own.
_NAME = re.compile(r"hf://?([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(?:/(.*))?")
_PLAIN_MODEL = "model.onnx"
_PLAIN_DECODERS = ("decoder_model_merged.onnx", "decoder_with_past_model.onnx")
# The files that may go with a decoder, by how their names start.
_PARTS = {
    "decoder_model_merged": ("embed_tokens", "encoder_model"),
    "decoder_with_past_model": ("embed_tokens", "encoder_model", "decoder_model"),
    "model": ("embed_tokens",),
}
# Tokenizers, chat templates, and the settings of generation, preprocessing and pooling. The
# layers that sentence-transformers puts after pooling have weights of their own.
_SETTINGS = re.compile(
    r"(tokenizer|special_tokens_map|modules|config_sentence_transformers)\.json"
    r"|((tokenizer|generation|genai|preprocessor|sentence_bert)_|\d+_\w+/)?config\.json"
    r"|\d+_\w+/model\.safetensors"
    r"|chat_template\.(jinja|json)"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str
    path: str  # Of a file or a folder in the repository. It is empty for the root.


def is_name(model: object) -> bool:
    # pathlib joins the two slashes.
    if isinstance(model, PurePath):
        return str(model).startswith("hf:/")
    return isinstance(model, str) and model.startswith("hf://")


def parse(model: object) -> HubName:
    found = _NAME.fullmatch(str(model))
    if not found:
        raise InputError(f"{model}: a name on the hub is hf://OWNER/NAME[@REVISION][/PATH]")
    repository, revision, path = found.groups("")
    return HubName(repository, urllib.parse.unquote(revision) or "main", path.strip("/"))


class _Snapshot:
    """One commit of a repository, so that all the files of a model belong together.

    The hub's cache does not say which files a commit has, so that list is kept in the library's
    folder for assets. Without it, an offline run could take half of a download for the whole.
    """

    def __init__(self, name: HubName) -> None:
        try:
            self._hub = require("huggingface_hub", "hub")
            self._errors = require("huggingface_hub.errors", "hub")
            constants = require("huggingface_hub.constants", "hub")
        except ImportError as error:
            raise InputError(str(error)) from None
        self._name = name
        self._is_offline = False
        self.lists_every_file = True
        key = urllib.parse.quote(f"{name.repository}@{name.revision}", safe="")
        self._list = Path(constants.HF_ASSETS_CACHE, "graphkiln", f"{key}.json")
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = self._hub.model_info(name.repository, revision=name.revision, timeout=timeout)
            self.commit: str = info.sha
            self.files: list[str] = [file.rfilename for file in info.siblings]
        except Exception as error:  # Each version of the library has another HTTP client.
            self._is_offline = True
            if not self._read_list() and not self._list_cache():
                raise
            if not isinstance(error, self._errors.OfflineModeIsEnabled):
                logging.getLogger("graphkiln").warning(
                    "%s comes from the cache: %s", name.repository, _first_line(error)
                )

    def _read_list(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            self.commit, self.files = json.loads(self._list.read_text())
            return True
        return False

    def _list_cache(self) -> bool:
        """For a cache that another program has filled."""
        try:
            folder = Path(
                self._hub.snapshot_download(
                    self._name.repository,
                    revision=self._name.revision,
                    local_files_only=True,
                    allow_patterns=[],
                )
            )
        except self._errors.LocalEntryNotFoundError:
            return False
        self.commit = folder.name
        self.files = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]
        self.lists_every_file = False
        return True

    def keep_list(self) -> None:
        if self._is_offline:
            return
        with contextlib.suppress(OSError):  # The cache may be read-only.
            self._list.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._list.parent) as folder:
                draft = Path(folder, "list")
                draft.write_text(json.dumps([self.commit, self.files]))
                draft.replace(self._list)

    def download(self, file: str) -> str:
        path: str = self._hub.hf_hub_download(
            self._name.repository, file, revision=self.commit, local_files_only=self._is_offline
        )
        return path


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _explaining(model: object) -> Iterator[None]:
    """Turns the library's errors into ours."""
    try:
        yield
    except (InputError, SystemFailure) as error:
        raise type(error)(f"{model}: {error}") from None
    except Exception as error:
        errors = require("huggingface_hub.errors", "hub")
        how = "log in with 'hf auth login', or set HF_TOKEN"
        causes = {
            errors.GatedRepoError: f"it is gated; accept its terms on its page, and {how}",
            errors.RepositoryNotFoundError: f"there is no such repository; if it is private, {how}",
            errors.RevisionNotFoundError: "the repository has no such revision",
            errors.HFValidationError: _first_line(error),
        }
        for kind, cause in causes.items():
            if isinstance(error, kind):
                raise InputError(f"{model}: {cause}") from None
        cause = _first_line(error)
        if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
            cause = "the hub cannot be reached, or HF_HUB_OFFLINE is set"
        raise SystemFailure(
            f"{model}: it is not in the cache, and could not be downloaded: {cause}"
        ) from error


def _choose(name: HubName, snapshot: _Snapshot, generates: bool) -> str:
    """The file that a name stands for."""
    if name.path.endswith(".kiln"):
        raise InputError("a .kiln file holds machine code, which is never taken from the hub")
    if name.path in snapshot.files:
        if not name.path.endswith((".onnx", ".pb")):
            raise InputError("only an .onnx file or a TensorFlow graph's .pb file is a model")
        return name.path
    plain_names = (_PLAIN_MODEL, *_PLAIN_DECODERS) if generates else (_PLAIN_MODEL,)
    for plain in plain_names:
        for folder in (name.path, posixpath.join(name.path, "onnx")):
            if (file := posixpath.join(folder, plain)) in snapshot.files:
                return file
    if not snapshot.lists_every_file:
        raise SystemFailure("it is not in the cache, and the hub cannot be asked for it")

    models = sorted(file for file in snapshot.files if file.endswith(".onnx"))
    inside = [file for file in models if file.startswith(posixpath.join(name.path, ""))]
    if len(inside) == 1:
        return inside[0]
    if not models:
        folder = name.repository.partition("/")[2]
        export = shlex.join(["optimum-cli", "export", "onnx", "--model", name.repository, folder])
        raise InputError(
            "the repository has no ONNX file. Export one, in an environment with "
            f"'pip install optimum-onnx[onnxruntime]':\n  {export}"
        )
    problem = f"it has no {_PLAIN_MODEL}" if inside else "there is no such ONNX file"
    most_shown = 30
    listed = "\n  ".join((inside or models)[:most_shown])
    raise InputError(f"{problem}; name one of these, as hf://{name.repository}/FILE:\n  {listed}")


def _settings_of(model: str, files: list[str]) -> list[str]:
    folder = posixpath.dirname(model)
    folders = {
        folder,
        posixpath.dirname(folder) if posixpath.basename(folder) == "onnx" else folder,
    }
    prefixes = [posixpath.join(x, "") for x in folders]
    return [
        file
        for file in files
        if any(file.startswith(x) and _SETTINGS.fullmatch(file, len(x)) for x in prefixes)
    ]


def _parts_of(decoder: str, files: list[str]) -> list[str]:
    """The other graphs that generation reads: the embeddings, the encoder, and a first decoder."""
    found = re.fullmatch(rf"(.*/)?({'|'.join(_PARTS)})([^/]*)", decoder)
    if not found:
        return []
    folder, stem, variant = found.groups("")
    chosen = []
    for part in _PARTS[stem]:
        candidates = [folder + part + variant, f"{folder}{part}.onnx"]
        chosen += [file for file in candidates if file in files][:1]
    return chosen


def _download_graph(snapshot: _Snapshot, file: str) -> str:
    path = snapshot.download(file)
    for location in _core.external_data_locations(path):
        weights = posixpath.normpath(posixpath.join(posixpath.dirname(file), location))
        # The reader reports any other location, and refuses one that leaves the model's folder.
        if weights in snapshot.files:
            snapshot.download(weights)
    return path


def fetch(model: Model, generates: bool = False) -> Model | str:
    """The local file of a model on the hub. Anything but such a name is returned as it is."""
    if not is_name(model):
        return model
    name = parse(model)
    with _explaining(model):
        snapshot = _Snapshot(name)
        file = _choose(name, snapshot, generates)
        for settings in _settings_of(file, snapshot.files):
            snapshot.download(settings)
        for part in _parts_of(file, snapshot.files) if generates else ():
            _download_graph(snapshot, part)
        path = _download_graph(snapshot, file)
        snapshot.keep_list()
        return path
