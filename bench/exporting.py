"""Writes a workload as ONNX, with a symbolic batch and length."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, nn

from bench.workloads.kinds import CONVOLUTIONS, Inputs
from bench.workloads.modules import BareAttention, PackedAttention, Recurrent, Suppression

OPSET = 17
NamedArrays = dict[str, NDArray[np.generic]]


def input_names(inputs: Inputs) -> list[str]:
    return [f"input{number}" for number in range(len(inputs))]


def named(inputs: Inputs) -> dict[str, Tensor]:
    return dict(zip(input_names(inputs), inputs, strict=True))


def named_arrays(inputs: Inputs) -> NamedArrays:
    return {name: x.cpu().numpy() for name, x in named(inputs).items()}


def as_contrib_operator(model: PackedAttention, inputs: Inputs) -> onnx.ModelProto:
    names = input_names(inputs)
    weights = model.qkv.weight.T.cpu().numpy()
    element = helper.np_dtype_to_tensor_dtype(weights.dtype)
    shape: list[str | int] = ["batch", "length", weights.shape[0]]
    operands = [names[0], "weights", "bias", names[1]]
    graph = helper.make_graph(
        [
            helper.make_node(
                "Attention", operands, ["output"], domain="com.microsoft", num_heads=model.heads
            )
        ],
        "attention",
        [
            helper.make_tensor_value_info(names[0], element, shape),
            helper.make_tensor_value_info(names[1], onnx.TensorProto.INT32, shape[:2]),
        ],
        [helper.make_tensor_value_info("output", element, shape)],
        [
            numpy_helper.from_array(weights, "weights"),
            numpy_helper.from_array(model.qkv.bias.cpu().numpy(), "bias"),
        ],
    )
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets)


def as_standard_operator(model: BareAttention, inputs: Inputs) -> onnx.ModelProto:
    names, element = input_names(inputs), onnx.TensorProto.FLOAT16
    shape: list[str | int] = ["batch", inputs[0].shape[1], "length", inputs[0].shape[3]]
    shapes: list[list[str | int]] = [shape, shape, shape, ["batch", 1, 1, "length"]]
    graph = helper.make_graph(
        [helper.make_node("Attention", names, ["output"], is_causal=int(model.causal))],
        "attention",
        [helper.make_tensor_value_info(name, element, shapes[i]) for i, name in enumerate(names)],
        [helper.make_tensor_value_info("output", element, shape)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])


def as_suppression(model: Suppression) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : {OPSET}]>
        suppression (float[1, count, 4] input0, float[1, 1, count] input1) => (int64[?] output)
        <int64 most = {{{2**31}}}, float threshold = {{{model.threshold}}}, int64 column = {{2}}> {{
            selected = NonMaxSuppression(input0, input1, most, threshold)
            output = Gather<axis = 1>(selected, column)
        }}""")


def sample_of(inputs: Inputs) -> Inputs:
    """A batch of two, as the exporter takes a size of 1 for a constant.

    The length is the real one, as a model may drop a sliding window that covers its whole input.
    """
    return tuple(torch.cat([x[:1]] * 2) for x in inputs)


def open_axes_of(model: nn.Module, inputs: Inputs) -> tuple[int, ...]:
    """The batch, and the length of a sequence of tokens."""
    convolves = any(isinstance(module, CONVOLUTIONS) for module in model.modules())
    is_signal = inputs[0].is_floating_point() and (convolves or inputs[0].dim() > 3)
    return (0,) if is_signal else (0, 1)


def export_by_dynamo(model: nn.Module, sample: Inputs, path: Path, axes: tuple[int, ...]) -> None:
    shapes = torch.export.ShapesCollection()
    for x in sample:
        shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            sample,
            path,
            input_names=input_names(sample),
            dynamic_shapes=shapes.dynamic_shapes(model, sample),
            verbose=False,
        )


def export_by_tracing(model: nn.Module, sample: Inputs, path: Path, axes: dict[int, str]) -> None:
    """With PyTorch's older exporter."""
    names = input_names(sample)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            sample,
            path,
            input_names=names,
            dynamic_axes=dict.fromkeys(names, axes),
            dynamo=False,
        )


def export(model: nn.Module, inputs: Inputs, path: Path, open_axes: tuple[int, ...] = ()) -> None:
    """The batch is left open, and so is a length, unless other axes are named."""
    if isinstance(model, PackedAttention):
        onnx.save(as_contrib_operator(model, inputs), path)
        return
    if isinstance(model, BareAttention):
        onnx.save(as_standard_operator(model, inputs), path)
        return
    if isinstance(model, Suppression):
        onnx.save(as_suppression(model), path)
        return
    if isinstance(model, Recurrent):
        # The newer exporter fixes the length.
        export_by_tracing(model, inputs, path, {0: "length", 1: "batch"})
        return
    sample, open_axes = sample_of(inputs), open_axes or open_axes_of(model, inputs)
    try:
        export_by_dynamo(model, sample, path, open_axes)
    except torch.onnx.OnnxExporterError:
        export_by_tracing(model, sample, path, {axis: f"size{axis}" for axis in open_axes})
