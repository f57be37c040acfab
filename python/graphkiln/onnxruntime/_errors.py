"""ONNX Runtime's exceptions. Each is also one of Graphkiln's."""

from typing import NoReturn

from graphkiln._core import InputError, SystemFailure


class Fail(SystemFailure):
    """The run was terminated, or the device or the system failed."""


class InvalidArgument(InputError):
    """An input, an output or an option is wrong."""


class NoSuchFile(InputError):
    """There is no model at the path."""


class InvalidProtobuf(InputError):
    """The file is no ONNX model."""


class InvalidGraph(InputError):
    """The model cannot be compiled."""


class NotImplemented(InputError):
    """Graphkiln does not have this part of ONNX Runtime."""


# Libraries name these two in their `except` clauses. Fail is raised in their place.
class RuntimeException(SystemFailure):
    pass


class EPFail(SystemFailure):
    pass


def refuse(name: str, advice: str = "") -> NoReturn:
    ending = f"; {advice}" if advice else ""
    raise NotImplemented(  # noqa: F901
        f"Graphkiln stands in for onnxruntime, and does not support {name}{ending}"
    )
