"""Chats as text, through the Jinja template in a model's folder."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from graphkiln import _text
from graphkiln._core import InputError

Message = Mapping[str, Any]

_SETTINGS = ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: it cannot be read as UTF-8: {error}") from None


def _read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, (folder / name for name in _SETTINGS)):
        try:
            settings |= {k: v for k, v in json.loads(_read_text(path)).items() if v is not None}
        except (AttributeError, json.JSONDecodeError) as error:
            raise InputError(f"{path}: it must hold one JSON object: {error}") from None
    if (folder / _TEMPLATE).is_file():
        settings["chat_template"] = _read_text(folder / _TEMPLATE)
    return settings


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses the messages: {message}")


@functools.cache
def _environment() -> Any:
    """With the whitespace rules, the functions and the tags that transformers gives templates."""
    try:
        from jinja2 import ext, sandbox
    except ImportError:
        raise InputError("messages need Jinja: pip install 'graphkiln[text]'") from None

    class GenerationTag(ext.Extension):
        """It marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment: Any = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, GenerationTag]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    """The template of the folder that holds a tokenizer, which need not have one."""

    def __init__(self, folder: Path) -> None:
        settings = _read_settings(folder)
        found = settings.get("chat_template") or []
        named = [{"name": "default", "template": found}] if isinstance(found, str) else found
        try:
            self._sources = {x["name"]: x["template"] for x in named}
        except (KeyError, TypeError):
            raise InputError(f"{folder}: 'chat_template' must hold templates") from None
        self._compiled: dict[str, Any] = {}
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def __bool__(self) -> bool:
        return "default" in self._sources

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The text up to where the assistant's answer begins."""
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise InputError(
                f"messages must be a list of dicts with a role and content, found {messages!r:.80}"
            )
        if not self:
            raise InputError(
                f"the model's folder has no chat template, in {_TEMPLATE} or tokenizer_config.json"
            )
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        context = {**self._special_tokens, **defaults, **variables, "messages": messages}
        environment = _environment()
        try:
            if name not in self._compiled:
                self._compiled[name] = environment.from_string(self._sources[name])
            return str(self._compiled[name].render(context))
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template fails: {error}") from None


def encode_message(tokenizer: Path, text: str) -> list[int]:
    """The tokens of a chat in which the user has said this."""
    chat = ChatTemplate(tokenizer.parent).render([{"role": "user", "content": text}], {})
    return _text.encode(tokenizer, chat, False)
