"""Prints docs/operators.md from the driver's own list: operator_table.py build/bin/graphkiln"""

import subprocess
import sys
from pathlib import Path

from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

INTRODUCTION = """\
# Operators

Every numeric operator of ONNX 1.24 runs on every target, in all its versions from opset 6 to 29. So
do the operators of ONNX Runtime 1.32 and of TensorRT that are in the table.
Model-local functions and sparse initializers are supported too.

Strings, complex numbers, 6-bit floats, image decoding, training and `ai.onnx.ml` get an error that
names them. One error lists all of a file's unsupported operators and unknown attributes. An
attribute's value that is not implemented is an error too, and so is an index out of range, unless
the operator defines a result for it.

The types are those of an operator's first input. *Small floats* are the 8-bit and 4-bit ones, and
*small integers* the 4-bit and 2-bit ones; they are moved and converted, and have no arithmetic.

Random operators draw new numbers in each run and each process. With a seed, each new program draws
the same numbers in the same series of runs, on every target. The seed is the node's own `seed`, or
else the driver's `--seed` or Python's `seed=`.

## Later opsets

A new opset can change what an operator means, with no sign in the node: opset 29 gave
`HammingWindow` other coefficients. So a file with an opset beyond 29 is judged by operator.

- One that is marked *and later* runs as in opset 29, as its result follows from arithmetic or
  indexing alone. An attribute, an input or a type that Graphkiln does not know is still an error.
- Any other is refused by name. Export the model for opset 29 or lower.

## TensorRT's operators

They follow TensorRT's documentation and its open plugins, and have not been compared with TensorRT
itself. Their domain may be `trt`, `TRT` or `trt.plugins`. As in the plugin, `EfficientNMS_TRT`
takes only the best 5,000 scores of an image as candidates, and pads its results with zeros.

## All operators

`scripts/operator_table.py` writes this page from `graphkiln onnx --list --detailed`.

| Operator | Opsets | Types | Limits |
|---|---|---|---|"""

SETTLED_OPERATORS = (Path(__file__).parents[1] / "src/import/later_opsets.cpp").read_text()
KINDS = {
    "floats": {"float16", "bfloat16", "float", "double"},
    "integers": {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": {"bool"},
    "small floats": {"float8e4m3fn", "float8e5m2", "float8e8m0", "float4e2m1"},
    "small integers": {"int4", "uint4", "int2", "uint2"},
}
MICROSOFT = {
    f"{schema.domain}.{schema.name}": schema
    for schema in get_all_operator_schema()
    if schema.domain == "com.microsoft"
}


def types_of(name: str) -> str:
    schema = MICROSOFT.get(name) or (defs.get_schema(name) if defs.has(name) else None)
    if name.endswith("DequantizeLinear") and schema is None:
        return "small integers" if "INT4" in name else "small floats"
    if schema is None or name == "ConstantFill":
        return "floats"
    first = (schema.inputs or schema.outputs)[0]
    elements = {text.split("(")[-1].rstrip(")") for text in first.types}
    return ", ".join(kind for kind, members in KINDS.items() if members & elements)


def main(driver: str) -> None:
    print(INTRODUCTION)
    listing = subprocess.check_output([driver, "onnx", "--list", "--detailed"], text=True)
    for line in listing.splitlines():
        name, first, last, limits = line.split("\t")
        opsets = first if first == last else f"{first} to {last}"
        later = " and later" if f'"{name}"' in SETTLED_OPERATORS else ""
        print(f"| {name} | {opsets}{later} | {types_of(name)} | {limits} |")


if __name__ == "__main__":
    main(sys.argv[1])
