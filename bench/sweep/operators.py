"""Each operator as the nodes that PyTorch's exporter writes, and as eager PyTorch runs it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bench.peer import conv1d_channels_last
from bench.sweep.net import Shape, Value

EPSILON = 1e-5
Sizes = int | Shape  # One size stands for every spatial axis.
ACTIVATIONS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "relu": ("Relu", functional.relu),
    "gelu": ("Gelu", functional.gelu),
    "sigmoid": ("Sigmoid", torch.sigmoid),
    "hardswish": ("HardSwish", functional.hardswish),
    "leaky_relu": ("LeakyRelu", functional.leaky_relu),
}
REDUCTIONS = {
    "mean": ("ReduceMean", torch.mean),
    "sum": ("ReduceSum", torch.sum),
    "max": ("ReduceMax", torch.amax),
    "l2": ("ReduceL2", partial(torch.norm, p=2)),
}


def one_node(op_type: str, function: Callable[..., Tensor], *xs: Value, **attributes: Any) -> Value:
    net = xs[0].net
    return net.value(net.node(op_type, *xs, **attributes), function, *xs)


def add(x: Value, y: Value) -> Value:
    return one_node("Add", torch.add, x, y)


def multiply(x: Value, y: Value) -> Value:
    return one_node("Mul", torch.mul, x, y)


def activate(x: Value, name: str | None) -> Value:
    if name == "silu":
        return x.net.value(x.net.node("Mul", x, x.net.node("Sigmoid", x)), functional.silu, x)
    return one_node(*ACTIVATIONS[name], x) if name else x


def permute(x: Value, *order: int) -> Value:
    """In PyTorch it is a view, until `reshape` or `stored` needs a copy."""
    return one_node("Transpose", lambda x: x.permute(order), x, perm=order)


def stored(x: Value) -> Value:
    return x.net.value(x.name, Tensor.contiguous, x)


def reshape(x: Value, *shape: int) -> Value:
    """As in ONNX, a 0 keeps the size of its axis."""
    sizes = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.net.value(x.net.node("Reshape", x, shape), lambda x: x.reshape(sizes), x)


def narrow(x: Value, axis: int, start: int, end: int) -> Value:
    name = x.net.node("Slice", x, [start], [end], [axis])
    return x.net.value(name, lambda x: x.narrow(axis, start, end - start), x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return one_node("Concat", lambda *parts: torch.cat(parts, axis), *parts, axis=axis)


def roll(x: Value, shift: int, axes: Shape) -> Value:
    net, name = x.net, x.name
    for axis in axes:
        bounds = [([shift], [x.shape[axis]]), ([0], [shift])]
        name = net.node("Concat", *(net.node("Slice", name, *b, [axis]) for b in bounds), axis=axis)
    return net.value(name, lambda x: x.roll([-shift] * len(axes), axes), x)


def reduce(x: Value, kind: str, axes: Shape) -> Value:
    op_type, function = REDUCTIONS[kind]
    return x.net.value(x.net.node(op_type, x, axes), partial(function, dim=axes, keepdim=True), x)


def softmax(x: Value, axis: int) -> Value:
    return one_node("Softmax", lambda x: x.softmax(axis), x, axis=axis)


def scale_and_bias(x: Value, size: int) -> tuple[Value, Value]:
    return x.net.weight((size,), 0.1, mean=1), x.net.weight((size,), 0.1)


def layer_norm(x: Value) -> Value:
    def run(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, scale.shape, scale, bias, EPSILON)

    return one_node("LayerNormalization", run, x, *scale_and_bias(x, x.shape[-1]), epsilon=EPSILON)


def rms_norm(x: Value) -> Value:
    net, node, scale = x.net, x.net.node, x.net.weight(x.shape[-1:], 0.1, mean=1)
    wide = node("Cast", x, to=1)
    squares = node("ReduceMean", node("Pow", wide, np.array(2, np.float32)), [-1])
    root = node("Sqrt", node("Add", squares, np.array(EPSILON, np.float32)))
    name = node("Mul", scale, node("CastLike", node("Mul", wide, node("Reciprocal", root)), x))
    return net.value(name, lambda x, w: functional.rms_norm(x, w.shape, w, EPSILON), x, scale)


def group_norm(x: Value, groups: int) -> Value:
    net, node = x.net, x.net.node
    scale, bias = scale_and_bias(x, x.shape[1])
    ones, zeros = (torch.full((groups,), n, dtype=net.dtype).numpy() for n in (1, 0))
    rows = node("Reshape", x, [0, groups, -1])
    rows = node("InstanceNormalization", rows, ones, zeros, epsilon=EPSILON)
    pixel_axes = list(range(1, len(x.shape) - 1))
    name = node(
        "Mul", node("Reshape", rows, node("Shape", x)), node("Unsqueeze", scale, pixel_axes)
    )
    name = node("Add", name, node("Unsqueeze", bias, pixel_axes))
    return net.value(name, lambda x, *w: functional.group_norm(x, groups, *w), x, scale, bias)


def matmul(x: Value, y: Value) -> Value:
    product = one_node("MatMul", torch.matmul, x, y)
    x.net.flops += 2 * product.meta.numel() * x.shape[-1]
    return product


def linear(x: Value, features: int, *, bias: bool = True) -> Value:
    net, depth = x.net, x.shape[-1]
    weights = [net.weight((features, depth), depth**-0.5)]
    name = net.node("MatMul", x, net.node("Transpose", weights[0]))
    if bias:
        weights.append(net.weight((features,), 0.1))
        name = net.node("Add", name, weights[1])
    net.flops += 2 * x.meta.numel() * features
    return net.value(name, functional.linear, x, *weights)


def for_each_axis(x: Value, sizes: Sizes) -> Shape:
    return (sizes,) * (len(x.shape) - 2) if isinstance(sizes, int) else sizes


def conv(
    x: Value,
    channels: int,
    kernel: Sizes,
    *,
    stride: Sizes = 1,
    padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = True,
    transposed: bool = False,
) -> Value:
    """By default it is padded so that the stride alone divides or multiplies the image's sides."""
    kernel, stride, dilation = (for_each_axis(x, sizes) for sizes in (kernel, stride, dilation))
    if padding is None:
        spans = zip(kernel, stride, dilation, strict=True)
        padding = tuple(max(d * (k - 1) + 2 - s, 0) // 2 for k, s, d in spans)
    padding = for_each_axis(x, padding)
    rows, columns = (x.shape[1], channels) if transposed else (channels, x.shape[1])
    depth = math.prod(kernel) * x.shape[1] // groups
    weights = [x.net.weight((rows, columns // groups, *kernel), depth**-0.5)]
    weights += [x.net.weight((channels,), 0.1)] if bias else []
    function = getattr(functional, f"conv{'_transpose' * transposed}{len(kernel)}d")
    y = one_node(
        "ConvTranspose" if transposed else "Conv",
        partial(
            conv1d_channels_last if function is functional.conv1d else function,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        ),
        x,
        *weights,
        strides=stride,
        pads=padding * 2,
        dilations=dilation,
        group=groups,
    )
    positions = (x if transposed else y).meta.numel() // rows
    x.net.flops += 2 * positions * weights[0].meta.numel()
    return y


def pool(x: Value, kind: str, size: int, stride: int) -> Value:
    kernel, strides, pads = (for_each_axis(x, n) for n in (size, stride, (size - 1) // 2))
    function = getattr(functional, f"{kind}_pool{len(kernel)}d")
    op_type, counting = (
        ("MaxPool", {}) if kind == "max" else ("AveragePool", {"count_include_pad": 1})
    )
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}
    return one_node(op_type, lambda x: function(x, kernel, strides, pads), x, **window, **counting)


def resize(x: Value, mode: str, scale: float, *, align_corners: bool = False) -> Value:
    """The mode has PyTorch's name for it."""
    sizes = [int(size * scale) for size in x.shape[2:]]
    if mode == "nearest":
        options, coordinates = {}, "asymmetric"
    else:
        options = {"align_corners": bool(align_corners)}
        coordinates = "align_corners" if align_corners else "pytorch_half_pixel"
    shape = x.net.node("Concat", x.net.node("Shape", x, end=2), sizes, axis=0)
    name = x.net.node(
        "Resize",
        *(x, None, None, shape),
        mode=mode.removeprefix("bi").removeprefix("tri"),
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor",
    )
    return x.net.value(name, lambda x: functional.interpolate(x, sizes, mode=mode, **options), x)


def grid_sample(x: Value, grid: Value, mode: str = "bilinear", padding: str = "zeros") -> Value:
    run = partial(functional.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    return one_node("GridSample", run, x, grid, mode=mode.removeprefix("bi"), padding_mode=padding)


def gather_elements(x: Value, indices: Value) -> Value:
    """Along the last axis. The indices, of two axes, are the same for every matrix of `x`."""
    net, node = x.net, x.net.node
    shape = node("Concat", node("Shape", x, end=-2), node("Shape", indices), axis=0)
    name = node("GatherElements", x, node("Expand", indices, shape), axis=-1)
    return net.value(name, lambda x, i: x.gather(-1, i.expand(*x.shape[:-2], -1, -1)), x, indices)


def look_up(table: Value, indices: Value) -> Value:
    return one_node("Gather", lambda table, i: functional.embedding(i, table), table, indices)


def distances(x: Value, axis: int, limit: int) -> Value:
    """Between each two positions of that axis, clipped to the limit, and counted from it."""
    net, node = x.net, x.net.node
    length = node("Squeeze", node("Shape", x, start=axis, end=axis + 1))
    positions = node("Range", 0, length, 1)
    between = node("Sub", node("Unsqueeze", positions, [1]), positions)
    name = node("Add", node("Clip", between, -limit, limit), limit)

    def run(x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[axis], device=x.device)
        return (positions[:, None] - positions).clamp(-limit, limit) + limit

    return net.value(name, run, x)


def window_mask(x: Value, reach: int) -> Value:
    """A bias for the queries `x` that hides the keys which are more than `reach` away."""
    net, node, offsets = x.net, x.net.node, distances(x, 2, reach + 1)
    is_near = node("LessOrEqual", node("Abs", node("Sub", offsets, reach + 1)), reach)

    def run(x: Tensor, offsets: Tensor) -> Tensor:
        return torch.where((offsets - reach - 1).abs() <= reach, 0, -math.inf).to(x.dtype)

    return net.value(node("Where", is_near, 0.0, -math.inf), run, x, offsets)


def rotary(x: Value, cosines: Value, sines: Value) -> Value:
    """As transformers writes it, with the halves of each head swapped."""
    size = x.shape[-1]
    second = one_node("Neg", torch.neg, narrow(x, 3, size // 2, size))
    turned = concat([second, narrow(x, 3, 0, size // 2)], 3)
    return add(multiply(x, cosines), multiply(turned, sines))


def attention(
    q: Value, k: Value, v: Value, bias: Value | None = None, *, causal: bool = False
) -> Value:
    """On [batch, heads, length, size]. Several heads of queries may share one of keys."""
    net, node = q.net, q.net.node
    heads, size, heads_per_group = q.shape[1], q.shape[3], q.shape[1] // k.shape[1]

    def repeated(x: Value) -> str:
        if heads_per_group == 1:
            return x.name
        copies = node("Expand", node("Unsqueeze", x, [2]), [1, 1, heads_per_group, 1, 1])
        return node("Reshape", copies, [0, heads, -1, size])

    keys = node("Transpose", repeated(k), perm=[0, 1, 3, 2])
    # The file holds this rounded to the net's type, so PyTorch must use the same.
    root = torch.tensor(size**-0.25, dtype=net.dtype).item()
    scores = node("MatMul", node("Mul", q, root), node("Mul", keys, root))
    if causal:
        hidden = node("Expand", -math.inf, node("Shape", scores, start=2))
        scores = node("Add", scores, node("Trilu", hidden, 1))
    scores = node("Add", scores, bias) if bias else scores
    name = node("MatMul", node("Softmax", scores), repeated(v))
    net.flops += (2 if causal else 4) * q.meta.numel() * k.shape[2]
    run = partial(
        functional.scaled_dot_product_attention,
        is_causal=bool(causal),
        scale=root**2,
        enable_gqa=heads_per_group > 1,
    )
    return net.value(name, run, q, k, v, *([bias] if bias else []))
