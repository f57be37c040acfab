"""A small network that exists twice: as an ONNX graph, and as a list of calls of eager PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 20  # What PyTorch's exporter writes.
IR_VERSION = 10
Shape = tuple[int, ...]
Fill = Callable[[Tensor], object]  # Sets a tensor's elements in place.


@dataclass(frozen=True)
class Value:
    net: "Net"
    name: str
    meta: Tensor  # It has the type and the shape, and no data.

    @property
    def shape(self) -> Shape:
        return tuple(self.meta.shape)


# A string names the result of an ONNX node. Numbers and arrays become constants.
Operand = Value | str | int | float | Sequence[int] | np.ndarray[Any, Any] | None


def element_type(dtype: torch.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class Net:
    """Its last value is its output. Every input's batch is divided by `batch_divisor`."""

    def __init__(self, dtype: torch.dtype, batch_divisor: int = 1) -> None:
        self.dtype, self.batch_divisor = dtype, batch_divisor
        self.flops = 0.0
        self.unread_bytes = 0  # Of tables that are not read whole.
        self.inputs: list[tuple[Value, Fill]] = []
        self.weights: list[tuple[Value, Fill]] = []
        self.calls: list[tuple[Value, Callable[..., Tensor], list[str]]] = []
        self.graph = onnx.GraphProto(name="case")

    def input(
        self,
        shape: Shape,
        fill: Fill = Tensor.normal_,
        *,
        labels: Sequence[str | None] = ("batch",),
        dtype: torch.dtype | None = None,
    ) -> Value:
        """The first axes that have labels are symbolic."""
        if labels[0] == "batch":
            shape = (max(shape[0] // self.batch_divisor, 1), *shape[1:])
        meta = torch.empty(shape, dtype=dtype or self.dtype, device="meta")
        value = Value(self, f"input{len(self.inputs)}", meta)
        self.inputs.append((value, fill))
        axes = [label or size for label, size in zip(labels, shape, strict=False)]
        axes += shape[len(labels) :]
        info = helper.make_tensor_value_info(value.name, element_type(meta.dtype), axes)
        self.graph.input.append(info)
        return value

    def weight(self, shape: Shape, deviation: float, mean: float = 0) -> Value:
        meta = torch.empty(shape, dtype=self.dtype, device="meta")
        value = Value(self, f"weight{len(self.weights)}", meta)
        self.weights.append((value, lambda x: x.normal_(mean, deviation)))
        return value

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, Value):
            return operand.name
        if isinstance(operand, str) or operand is None:
            return operand or ""
        if isinstance(operand, float):
            operand = torch.tensor(operand, dtype=self.dtype).numpy()
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
        return name

    def node(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Adds to the ONNX graph alone, and returns the name of the result."""
        name, inputs = f"value{len(self.graph.node)}", [self.name_of(x) for x in operands]
        self.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def value(self, name: str, function: Callable[..., Tensor], *operands: Value) -> Value:
        """Says how PyTorch computes the ONNX result of that name."""
        value = Value(self, name, function(*(x.meta for x in operands)))
        self.calls.append((value, function, [x.name for x in operands]))
        return value

    @property
    def output(self) -> Value:
        return self.calls[-1][0]

    @property
    def least_bytes(self) -> int:
        values = [self.output, *(value for value, _ in self.inputs + self.weights)]
        return int(sum(value.meta.nbytes for value in values)) - self.unread_bytes

    def model(self, seed: int) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(self.graph, opset_imports=opsets, ir_version=IR_VERSION)
        element, axes = element_type(self.output.meta.dtype), [None] * len(self.output.shape)
        model.graph.output.append(helper.make_tensor_value_info(self.output.name, element, axes))
        for name, weight in filled(self.weights, seed, "cpu").items():
            model.graph.initializer.append(numpy_helper.from_array(weight.numpy(), name))
        return model

    def run_eagerly(self, tensors: dict[str, Tensor]) -> Tensor:
        """On its inputs and weights, by name."""
        known = dict(tensors)
        for value, function, operands in self.calls:
            known[value.name] = function(*(known[name] for name in operands))
        return known[self.output.name]


def filled(leaves: list[tuple[Value, Fill]], seed: int, device: str) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    tensors = {}
    for value, fill in leaves:
        # A CPU draws float32 several times as fast as float16.
        dtype = torch.float32 if value.meta.is_floating_point() else value.meta.dtype
        tensor = torch.empty(value.shape, device=device, dtype=dtype)
        fill(tensor)
        tensors[value.name] = tensor.to(value.meta.dtype)
    return tensors
