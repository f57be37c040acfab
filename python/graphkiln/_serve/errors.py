"""How a request fails, in the form that its route's clients expect."""

import logging
import traceback
from typing import Any

import orjson
from starlette.responses import Response

from graphkiln._core import InputError, SystemFailure

logger = logging.getLogger("graphkiln")


class Refusal(Exception):
    """Ends a request with an HTTP status. `param` and `code` are those of OpenAI's errors."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self, path: str) -> dict[str, Any]:
        # It may quote a lone surrogate from the request, which UTF-8 cannot hold.
        message = str(self).encode(errors="replace").decode()
        if not path.startswith("/v1/"):
            return {"error": message}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status, self.headers)


def json_response(
    message: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    body = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def too_long(what: str, length: int | str, limit: int, param: str, remedy: str = "") -> Refusal:
    message = f"{what} has {length} tokens, and the model takes at most {limit}{remedy}"
    return Refusal(400, message, param=param, code="context_length_exceeded")


def as_refusal(error: Exception, private_paths: list[str]) -> Refusal:
    """The engine's messages start with the model's path, which clients are not told."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError | SystemFailure):
        message = str(error)
        for path in private_paths:
            message = message.replace(f"{path}: ", "")
        return Refusal(400 if isinstance(error, InputError) else 500, message)
    # Its message is left out of the log, as it may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return Refusal(500, f"the server failed with {type(error).__name__}")
