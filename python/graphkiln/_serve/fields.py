"""Reads the JSON objects of a request."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import orjson

from graphkiln._serve.errors import Refusal

REQUIRED: Any = object()
MOST_WHOLE = 2**63 - 1
NAMES_OF_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


def bad_field(name: str, complaint: str) -> Refusal:
    return Refusal(400, f"'{name}' {complaint}", param=name)


class Fields:
    """The members of one object. A null counts as absent. It knows which have not been read."""

    def __init__(self, members: Any, what: str = "the request") -> None:
        if not isinstance(members, dict):
            raise Refusal(400, f"expected an object as {what}, found {type(members).__name__}")
        self._unread = {name: value for name, value in members.items() if value is not None}

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            return cls(orjson.loads(body))
        except orjson.JSONDecodeError as error:
            raise Refusal(400, f"the request is not valid JSON: {error}") from None

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        value = self._unread.pop(name, None)
        if value is None:
            if default is REQUIRED:
                raise bad_field(name, "is required")
            return default
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(NAMES_OF_KINDS[kind] for kind in kinds)
            raise bad_field(name, f"must be {wanted}, found {NAMES_OF_KINDS[type(value)]}")
        return value

    def number(
        self, name: str, kind: type, least: float, most: float = MOST_WHOLE, default: Any = None
    ) -> Any:
        value = self.take(name, kind)
        if value is None:
            return default
        if not least <= value <= most or not math.isfinite(value):
            bounds = f"at least {least}" if value < least else f"at most {most}"
            raise bad_field(name, f"must be {bounds}, found {value}")
        return value

    def choice(self, name: str, known: Collection[str], default: Any) -> Any:
        value = self.take(name, str, default=REQUIRED if default is REQUIRED else None)
        if value is not None and value not in known:
            raise bad_field(name, f"must be one of {[*known]}, found '{value:.60}'")
        return default if value is None else value

    def refuse_the_rest(
        self, ignored: Collection[str] = (), neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Refuses the first unread member by name, so that no client takes it to be honoured.

        Args:
            ignored: Those that cannot change an answer.
            neutral: For some others, the value that asks for nothing.
        """
        for name, value in self._unread.items():
            if name not in ignored and value != (neutral or {}).get(name):
                shown = name[:60].encode(errors="replace").decode()
                message = f"'{shown}' is not supported"
                raise Refusal(400, message, param=shown, code="unsupported_parameter")


def as_inputs(name: str, value: str | list[Any], most: int) -> list[str] | list[list[int]]:
    """OpenAI's four forms of input: a text, tokens, or a list of either."""
    if not value and isinstance(value, list):
        raise bad_field(name, "must not be empty")
    inputs: list[Any] = [value] if isinstance(value, str) or type(value[0]) is int else value
    limit_inputs(name, len(inputs), most)
    are_texts = all(type(x) is str for x in inputs)
    if not are_texts and not all(type(x) is list and {*map(type, x)} == {int} for x in inputs):
        raise bad_field(name, "must be a text, a list of tokens, or a list of either")
    return inputs


def limit_inputs(name: str, count: int, most: int) -> None:
    if count > most:
        message = f"'{name}' makes {count} inputs, and a request may have {most}"
        raise Refusal(413, message, param=name)
