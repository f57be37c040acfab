"""The messages of the Open Inference Protocol, with its extension for binary tensors."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from graphkiln._arrays import numpy_type
from graphkiln._core import InputError
from graphkiln._program import TensorInfo
from graphkiln._serve.errors import Refusal
from graphkiln._serve.fields import REQUIRED, Fields

Tensors = dict[str, NDArray[Any]]
JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind.upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
TYPES = {datatype: name for name, datatype in DATATYPES.items()}
# Triton's parameters of a request, with the values that ask for nothing.
NEUTRAL = {
    "priority": 0,
    "timeout": 0,
    "sequence_id": 0,
    "sequence_start": False,
    "sequence_end": False,
}


@dataclass(frozen=True)
class Query:
    inputs: Tensors
    outputs: dict[str, bool]  # Whether each is wanted in binary.
    id: str | int | None


def describe(info: TensorInfo) -> dict[str, Any]:
    if info.is_sequence or (info.dtype is not None and info.dtype.name not in DATATYPES):
        raise InputError(f"the protocol cannot carry '{info.name}', which is {info}")
    shape = [size if isinstance(size, int) else -1 for size in info.shape or ()]
    datatype = None if info.dtype is None else DATATYPES[info.dtype.name]
    return {"name": info.name, "datatype": datatype, "shape": shape}


def configuration(info: TensorInfo) -> dict[str, Any]:
    """As Triton's route /config spells it."""
    described = describe(info)
    datatype = described["datatype"] or "INVALID"
    return {"name": info.name, "data_type": f"TYPE_{datatype}", "dims": described["shape"]}


def parameter(owner: Fields, name: str, kind: type, default: Any, neutral: dict[str, Any]) -> Any:
    """The one that is honoured. A client that gives another would misread the answer."""
    parameters = Fields(owner.take("parameters", dict, default={}))
    value = parameters.take(name, kind, default=default)
    parameters.refuse_the_rest(neutral=neutral)
    return value


def from_json(data: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        given = np.asarray(data)
        with np.errstate(all="ignore"):
            array = np.asarray(data, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"its data are no array of {dtype}: {error}") from None
    is_exact = "float" in dtype.name or np.array_equal(array, given)
    if given.dtype.kind not in "biuf" or not is_exact:
        raise InputError(f"its data must be numbers that {dtype} holds")
    return array


def from_binary(binary: memoryview, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.frombuffer(binary, np.uint8)
    # The copy is aligned, which bytes that follow JSON need not be.
    return array != 0 if dtype.kind == "b" else array.copy().view(dtype)


def read_tensor(entry: Fields, info: TensorInfo, binary: memoryview) -> tuple[NDArray[Any], int]:
    """And the bytes that it takes of `binary`."""
    size = parameter(entry, "binary_data_size", int, -1, {})
    datatype = entry.take("datatype", str, default=REQUIRED)
    shape = entry.take("shape", list, default=REQUIRED)
    if datatype != describe(info)["datatype"]:
        raise InputError(f"its datatype must be {describe(info)['datatype']}, found {datatype:.20}")
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"its shape must be a list of sizes, found {shape!r:.60}")
    dtype, count = numpy_type(TYPES[datatype]), math.prod(shape)
    if size < 0:
        array, size = from_json(entry.take("data", list, default=REQUIRED), dtype), 0
    elif size != count * dtype.itemsize or size > len(binary):
        raise InputError(f"it needs {count * dtype.itemsize} bytes, found {min(size, len(binary))}")
    else:
        array = from_binary(binary[:size], dtype)
    try:
        return array.reshape(shape), size
    except ValueError:
        raise InputError(f"its shape {shape} needs {count} elements, found {array.size}") from None


def read_raw_query(
    body: bytes, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> Query:
    """Triton's raw binary request has no JSON. Its bytes give the open size of the one input."""
    if len(inputs) != 1 or inputs[0].dtype is None:
        raise InputError(f"a raw binary request needs a model of one input, found {len(inputs)}")
    (info,) = inputs
    shape = describe(info)["shape"]
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1  # As in Triton, such a request has one row.
    try:
        array = from_binary(memoryview(body), np.dtype(info.dtype)).reshape(shape)
    except ValueError:
        raise InputError(f"{len(body)} bytes do not give '{info.name}', which is {info}") from None
    return Query({info.name: array}, {output.name: True for output in outputs}, None)


def split_body(body: bytes, json_length: str | None) -> tuple[Fields, memoryview]:
    try:
        length = len(body) if json_length is None else int(json_length)
        if not 0 <= length <= len(body):
            raise ValueError(f"{JSON_LENGTH} is {length}, and the body has {len(body)} bytes")
        # Unlike orjson, this parser takes the NaN and Infinity that Triton's client writes.
        return Fields(json.loads(body[:length])), memoryview(body)[length:]
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def read_query(
    body: bytes,
    json_length: str | None,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
) -> Query:
    if json_length == "0":
        return read_raw_query(body, inputs, outputs)
    message, binary = split_body(body, json_length)
    known, tensors = {info.name: info for info in inputs}, {}
    for members in message.take("inputs", list, default=REQUIRED):
        entry = Fields(members, "an input")
        name = entry.take("name", str, default=REQUIRED)
        if name not in known or name in tensors:
            raise InputError(f"'{name:.60}' is no input, or comes twice; the inputs are {[*known]}")
        try:
            tensors[name], taken = read_tensor(entry, known[name], binary)
        except (InputError, Refusal) as error:
            raise InputError(f"the input '{name}': {error}") from None
        binary = binary[taken:]
    if len(binary) > 0:
        raise InputError(f"{len(binary)} bytes follow the last input")

    names, wanted = [info.name for info in outputs], {}
    in_binary = parameter(message, "binary_data_output", bool, False, NEUTRAL)
    for members in message.take("outputs", list, default=[]):
        entry = Fields(members, "an output")
        name = entry.take("name", str, default=REQUIRED)
        if name not in names:
            raise InputError(f"there is no output '{name:.60}'; the outputs are {names}")
        wanted[name] = parameter(entry, "binary_data", bool, in_binary, {"classification": 0})
    return Query(tensors, wanted or dict.fromkeys(names, in_binary), read_id(message))


def read_id(message: Fields) -> str | int | None:
    identifier: str | int | None = message.take("id", str, int)
    try:
        orjson.dumps(identifier)
    except orjson.JSONEncodeError as error:
        raise InputError(f"'id' cannot be sent back: {error}") from None
    return identifier


def to_json(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if "float" in array.dtype.name:
        array = array.astype(np.float32) if array.itemsize < 4 else array
        if not np.isfinite(array).all():
            raise InputError(
                f"the output '{name}' holds a NaN or an infinity, which JSON cannot; "
                "ask for it with the parameter 'binary_data'"
            )
    return array.ravel()


def write_answer(model: str, query: Query, results: Mapping[str, Any]) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if anything follows that."""
    entries, pieces = [], []
    for name, in_binary in query.outputs.items():
        array = results[name]
        entry = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if in_binary:
            pieces.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": len(pieces[-1])}
        else:
            entry["data"] = to_json(name, array)
        entries.append(entry)
    message: dict[str, Any] = {"model_name": model, "model_version": "1", "outputs": entries}
    if query.id is not None:
        message["id"] = query.id
    text = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join([text, *pieces]), len(text) if pieces else None
