"""The command line of the server."""

import argparse
import hashlib
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Any

from graphkiln import _core, _hub
from graphkiln._core import InputError
from graphkiln._options import make_request

# Ray gives each replica its GPU, and a timeout would be mistaken for that of a request.
NOT_FOR_SERVING = ("device", "timeout")
KEY_VARIABLE = "GRAPHKILN_API_KEY"


def at_least(least: float, kind: type = int) -> object:
    def number(text: str) -> object:
        if not least <= (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"it must be at least {least}, found {text}")
        return value

    return number


def size(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(.+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"it must be NAME=N, found '{text}'")
    return found[1], int(found[2])


def add_flags_of(option: _core.OptionSpec, parser: argparse.ArgumentParser) -> None:
    """The same flags as the driver has."""
    group = parser.add_mutually_exclusive_group()
    for flag in option.flags:
        form: dict[str, Any] = (
            {"action": "append" if option.is_list else "store", "metavar": flag.placeholder}
            if flag.placeholder
            else {"action": "store_const", "const": flag.value}
        )
        group.add_argument(flag.name, dest=option.name, help=flag.help, **form)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("graphkiln serve", description="Answers requests over HTTP.")

    def add(flag: str, kind: Any, default: Any, metavar: str, text: str) -> None:
        text += "" if default is None else f"; by default {default}"
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=text)

    def add_list(flag: str, kind: Any, metavar: str, text: str) -> None:
        parser.add_argument(
            flag, type=kind, action="append", default=[], metavar=metavar, help=text
        )

    parser.add_argument("models", metavar="MODEL", nargs="+", help="A file, a folder or hf://NAME")
    add_list("--name", str, "NAME", "Once for each model; by default that of its file or folder")
    add("--host", str, "127.0.0.1", "ADDRESS", "To listen on")
    add("--port", at_least(0), 8000, "N", "To listen on, or 0 for any free one")
    add_list("--allow-host", str.lower, "NAME", "A further Host header to accept on the loopback")
    add("--api-key-file", Path, None, "FILE", f"Holds the key for clients; or set {KEY_VARIABLE}")
    add("--replicas", at_least(1), 1, "N", "Processes, each with the models; several need Ray")
    add("--ray", str, None, "ADDRESS", "Of a cluster to join, whose nodes can all read MODEL")
    add("--max-queue", at_least(1), 512, "N", "Requests that a replica holds at once")
    add("--max-body", at_least(1), 64 << 20, "BYTES", "Of a request")
    add("--max-inputs", at_least(1), 2048, "N", "Texts, messages or choices in a request")
    add("--client-timeout", at_least(0.001, float), 30, "SECONDS", "For a request to arrive")
    add("--drain-timeout", at_least(0, float), 25, "SECONDS", "For requests to end after SIGTERM")
    add("--max-batch", at_least(1), 1, "N", "Requests of tensors that may be joined")
    add("--batch-delay", at_least(0, float), 2, "MS", "How long one may wait for others")
    add("--mask", str, None, "INPUT", "Hides padding, so that different lengths can be joined")
    add_list("--warm-up", size, "NAME=N", "The largest size of a dimension of the tensors")
    return parser


def default_name(model: str) -> str:
    path = Path(model)
    name = path.name if path.is_dir() else path.stem
    if _hub.is_name(model):
        name = _hub.parse(model).repository.partition("/")[2]
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def by_name(models: list[str], names: list[str]) -> dict[str, str]:
    # Replicas need not run in this process's working directory. A link keeps its own name.
    models = [x if _hub.is_name(x) else os.path.abspath(x) for x in models]  # noqa: PTH100
    names = names or [*map(default_name, models)]
    if len(names) != len(models) or len(set(names)) != len(names):
        raise InputError(f"each model needs a --name of its own, found {names}")
    if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
        raise InputError("--name may hold only letters, digits and _.-")
    return dict(zip(names, models, strict=True))


def digest_of(key: bytes) -> bytes:
    """The settings hold only this, as they may be sent to a cluster."""
    return hashlib.sha256(key.strip()).digest()


def read_key(file: Path | None) -> bytes | None:
    """An empty key is an error, so that a secret which failed to arrive opens nothing."""
    try:
        key = file.read_bytes() if file else os.environb.get(KEY_VARIABLE.encode())
    except OSError as error:
        raise InputError(f"--api-key-file: {error}") from None
    if key is not None and len(key.split()) != 1:
        raise InputError(f"{file or KEY_VARIABLE} must hold one key, with no spaces")
    return key


def addresses_of(host: str, port: int) -> list[Any]:
    try:
        return socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except socket.gaierror as error:
        raise InputError(f"--host {host}: {error.strerror}") from None


def parse(words: list[str]) -> argparse.Namespace:
    """The result's `options` are the keywords for compile(), and its `models` are by name."""
    parser = make_parser()
    options = [x for x in _core.option_table() if x.name not in NOT_FOR_SERVING]
    for option in options:
        add_flags_of(option, parser)
    settings = parser.parse_intermixed_args(words)
    given = {option.name: vars(settings).pop(option.name) for option in options}
    settings.options = {name: value for name, value in given.items() if value is not None}
    make_request(settings.options)  # Refuses a bad value before anything is started.
    if folders := settings.options.get("external_data_folders"):
        settings.options["external_data_folders"] = [*map(os.path.abspath, folders)]
    settings.models = by_name(settings.models, vars(settings).pop("name"))
    settings.on_ray = settings.replicas > 1 or settings.ray is not None
    if settings.mask and settings.max_batch == 1:
        parser.error("--mask is for batching, which --max-batch turns on")
    if settings.port > 65535 or (settings.port == 0 and settings.on_ray):
        parser.error("--port must be from 1 to 65535")
    key = read_key(settings.api_key_file)
    settings.key_digest = key and digest_of(key)
    # IPv4 comes first, as "localhost" and "" stand for an address of each family.
    settings.family, *_, (settings.address, *_) = min(addresses_of(settings.host, settings.port))
    settings.is_on_loopback = ipaddress.ip_address(settings.address).is_loopback
    return settings
