"""What a line of the table of cases can ask for. Each function adds one case to an empty net.

Shapes are in ONNX's order. `then` names an activation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.peer import MOST_IMAGE_CHANNELS
from bench.sweep import operators as op
from bench.sweep.net import Net, Shape, Value

SEQUENCE = ("batch", "length")
HIDDEN = -10000.0  # The bias of a key that is padding.


def image(net: Net, shape: Shape) -> Value:
    """Inside a network it would lie with its channels last, so it is fed that way.

    A picture of a few channels is a network's own input, and comes as it is.
    """
    if shape[1] <= MOST_IMAGE_CHANNELS:
        return net.input(shape)
    x = net.input((shape[0], *shape[2:], shape[1]))
    return op.permute(x, 0, len(shape) - 1, *range(1, len(shape) - 1))


def as_image(y: Value) -> Value:
    """The output that matches `image`. PyTorch is left to store it in the layout that it likes."""
    return y if y.shape[1] <= MOST_IMAGE_CHANNELS else op.permute(y, 0, *range(2, len(y.shape)), 1)


def tokens(net: Net, shape: Shape) -> Value:
    return net.input(shape, labels=SEQUENCE[: len(shape) - 1])


def grid(net: Net, shape: Shape) -> Value:
    """Coordinates for GridSample, of which a few are outside the image."""
    return net.input(shape, lambda x: x.uniform_(-1.05, 1.05))


def reduce(net: Net, shape: Shape, kind: str, axes: Shape) -> Value:
    return op.reduce(net.input(shape), kind, axes)


def reduce_image(net: Net, shape: Shape, kind: str, axes: Shape) -> Value:
    return as_image(op.reduce(image(net, shape), kind, axes))


def squeeze_excite(net: Net, shape: Shape, squeezed: int) -> Value:
    x = image(net, shape)
    gate = op.activate(op.conv(op.reduce(x, "mean", (2, 3)), squeezed, 1), "silu")
    return as_image(op.multiply(x, op.activate(op.conv(gate, shape[1], 1), "sigmoid")))


def softmax(net: Net, shape: Shape, axis: int = -1) -> Value:
    return op.softmax(net.input(shape), axis)


def layer_norm(net: Net, shape: Shape, *, residual: bool = False) -> Value:
    x = tokens(net, shape)
    return op.layer_norm(op.add(x, tokens(net, shape)) if residual else x)


def rms_norm(net: Net, shape: Shape) -> Value:
    return op.rms_norm(tokens(net, shape))


def group_norm(net: Net, shape: Shape, groups: int, then: str | None = None) -> Value:
    return as_image(op.activate(op.group_norm(image(net, shape), groups), then))


def pool(net: Net, shape: Shape, kind: str, size: int, stride: int) -> Value:
    return as_image(op.pool(image(net, shape), kind, size, stride))


def conv(
    net: Net,
    shape: Shape,
    channels: int,
    kernel: op.Sizes,
    *,
    residual: bool = False,
    then: str | None = None,
    **options: Any,
) -> Value:
    y = op.conv(image(net, shape), channels, kernel, **options)
    y = op.add(y, image(net, (shape[0], *y.shape[1:]))) if residual else y
    return as_image(op.activate(y, then))


def conv_group_norm(net: Net, shape: Shape, channels: int, groups: int) -> Value:
    y = op.group_norm(op.conv(image(net, shape), channels, 3), groups)
    return as_image(op.activate(y, "silu"))


def linear(
    net: Net,
    shape: Shape,
    features: int,
    *,
    bias: bool = True,
    residual: bool = False,
    then: str | None = None,
) -> Value:
    y = op.activate(op.linear(tokens(net, shape), features, bias=bias), then)
    return op.add(y, tokens(net, (*shape[:-1], features))) if residual else y


def gated_linear(net: Net, shape: Shape, features: int, then: str) -> Value:
    both = op.linear(tokens(net, shape), 2 * features, bias=False)
    value, gate = (op.narrow(both, 2, start, start + features) for start in (0, features))
    return op.multiply(op.activate(value, then), gate)


def matmul(net: Net, shape: Shape, columns: int) -> Value:
    """A batch of products of two activations."""
    return op.matmul(net.input(shape), net.input((*shape[:-2], shape[-1], columns)))


def resize(net: Net, shape: Shape, mode: str, scale: float, **options: bool) -> Value:
    return as_image(op.resize(image(net, shape), mode, scale, **options))


def resize_concat(net: Net, shape: Shape, mode: str, levels: int) -> Value:
    """A pyramid, each level of which has half the sides of the one before, joined at full size."""
    parts = [image(net, shape)]
    for scale in (2**level for level in range(1, levels)):
        smaller = image(net, (*shape[:2], *(side // scale for side in shape[2:])))
        parts.append(op.resize(smaller, mode, scale))
    return as_image(op.concat(parts, 1))


def warp(net: Net, shape: Shape, mode: str = "bilinear", padding: str = "zeros") -> Value:
    x = image(net, shape)
    return as_image(op.grid_sample(x, grid(net, (shape[0], *shape[2:], 2)), mode, padding))


def deformable_attention(net: Net, shape: Shape, queries: int, points: int) -> Value:
    """Each query takes a weighted sum of a few points. The heads are part of the batch."""
    samples = op.grid_sample(image(net, shape), grid(net, (shape[0], queries, points, 2)))
    weights = net.input((shape[0], 1, queries, points))
    return op.reduce(op.multiply(samples, weights), "sum", (3,))


def gather_elements(net: Net, shape: Shape) -> Value:
    """Scores by distance become scores by key."""
    x = net.input(shape)
    return op.gather_elements(x, op.distances(x, len(shape) - 2, (shape[-1] - 1) // 2))


def embedding(net: Net, shape: Shape, rows: int, width: int) -> Value:
    ids = net.input(shape, lambda x: x.random_(rows), labels=SEQUENCE, dtype=torch.int64)
    net.unread_bytes = max(rows - ids.meta.numel(), 0) * width * net.dtype.itemsize
    return op.look_up(net.weight((rows, width), 1), ids)


def pixel_shuffle(net: Net, shape: Shape, factor: int) -> Value:
    def run(x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x, factor)

    x = image(net, shape)
    return as_image(op.one_node("DepthToSpace", run, x, blocksize=factor, mode="CRD"))


def channel_shuffle(net: Net, shape: Shape, groups: int) -> Value:
    x = op.reshape(image(net, shape), 0, groups, -1, *shape[2:])
    return as_image(op.reshape(op.permute(x, 0, 2, 1, 3, 4), 0, *shape[1:]))


def windows(net: Net, shape: Shape, side: int, shift: int = 0) -> Value:
    """Swin's roll and partition of [batch, height, width, channels]."""
    _, height, width, channels = shape
    x = op.roll(net.input(shape), shift, (1, 2)) if shift else net.input(shape)
    x = op.reshape(x, 0, height // side, side, width // side, side, channels)
    return op.reshape(op.permute(x, 0, 1, 3, 2, 4, 5), -1, side * side, channels)


def concat(net: Net, shape: Shape, others: Shape) -> Value:
    """Of an image, and others with those numbers of channels."""
    parts = [image(net, (shape[0], channels, *shape[2:])) for channels in (shape[1], *others)]
    return as_image(op.concat(parts, 1))


def transpose(net: Net, shape: Shape, order: Shape) -> Value:
    return op.stored(op.permute(net.input(shape), *order))


def pad(net: Net, shape: Shape, mode: str, amount: int) -> Value:
    x = image(net, shape)
    name = net.node("Pad", x, [0, 0, amount, amount] * 2, mode=mode.replace("replicate", "edge"))
    return as_image(net.value(name, lambda x: functional.pad(x, [amount] * 4, mode), x))


def heads(net: Net, shape: Shape, label: str | None = "length") -> Value:
    """[batch, heads, length, size], which lies as the projection before it would leave it."""
    batch, count, length, size = shape
    return op.permute(net.input((batch, length, count, size), labels=("batch", label)), 0, 2, 1, 3)


def merged_heads(y: Value) -> Value:
    return op.reshape(op.permute(y, 0, 2, 1, 3), 0, 0, -1)


def hide_last_keys(bias: Tensor) -> None:
    bias.zero_()[..., -3:] = HIDDEN


def attention(
    net: Net,
    shape: Shape,
    *,
    keys: int | None = None,
    kv_heads: int | None = None,
    bias: str | None = None,
    causal: bool = False,
) -> Value:
    """The bias is `padding`, `dense` (an input) or `learned` (a weight, the same for each item)."""
    batch, count, length, size = shape
    label = None if bias in ("dense", "learned") else "length"
    key_label, keys = label and ("keys" if keys else label), keys or length
    q = heads(net, shape, label)
    k, v = (heads(net, (batch, kv_heads or count, keys, size), key_label) for _ in "kv")
    biases: dict[str | None, Callable[[], Value | None]] = {
        None: lambda: None,
        "padding": lambda: net.input(
            (batch, 1, 1, keys), hide_last_keys, labels=("batch", None, None, key_label)
        ),
        "dense": lambda: net.input((batch, count, length, keys)),
        "learned": lambda: net.weight((1, count, length, keys), 1),
    }
    return merged_heads(op.attention(q, k, v, biases[bias](), causal=causal))


def sliding_attention(net: Net, shape: Shape, reach: int) -> Value:
    q, k, v = (heads(net, shape) for _ in "qkv")
    y = op.attention(q, k, v, op.window_mask(q, reach))
    net.flops *= min((2 * reach + 1) / shape[2], 1)
    return merged_heads(y)


def t5_attention(net: Net, shape: Shape, reach: int) -> Value:
    """Each head has a learned bias for each distance."""
    q, k, v = (heads(net, shape) for _ in "qkv")
    bias = op.look_up(net.weight((2 * reach + 1, shape[1]), 1), op.distances(q, 2, reach))
    return merged_heads(op.attention(q, k, v, op.stored(op.permute(bias, 2, 0, 1))))


def deberta_attention(net: Net, shape: Shape, reach: int) -> Value:
    """Queries and keys are each multiplied by a vector for every distance."""
    q, k, v = (heads(net, shape) for _ in "qkv")
    table, distances = (shape[1], shape[3], 2 * reach + 1), op.distances(q, 2, reach)
    by_query, by_key = (
        op.gather_elements(op.matmul(x, net.weight(table, 1 / shape[3])), distances) for x in (q, k)
    )
    return merged_heads(op.attention(q, k, v, op.add(by_query, op.permute(by_key, 0, 1, 3, 2))))


def sam_attention(net: Net, shape: Shape, side: int) -> Value:
    """The keys form a square, and the bias has a term for their row and one for their column."""
    q, k, v = (heads(net, shape, None) for _ in "qkv")
    rows, columns = (net.input((*shape[:3], *axes)) for axes in ((side, 1), (1, side)))
    return merged_heads(op.attention(q, k, v, op.reshape(op.add(rows, columns), 0, 0, 0, -1)))


def swin_attention(net: Net, shape: Shape) -> Value:
    """A learned bias, and a mask for each window."""
    batch, count, length, _ = shape
    q, k, v = (heads(net, shape, None) for _ in "qkv")
    mask = net.input((batch, 1, length, length), hide_last_keys)
    bias = op.add(net.weight((1, count, length, length), 1), mask)
    return merged_heads(op.attention(q, k, v, bias))


def rotary_attention(net: Net, shape: Shape, size: int, *, norms: bool = False) -> Value:
    """From the QKV projection on, with heads of that size. `norms` normalises Q and K first."""
    _, length, width = shape
    count = width // size
    qkv = op.reshape(op.linear(tokens(net, shape), 3 * width, bias=False), 0, 0, -1, size)
    q, k, v = (op.narrow(qkv, 2, part * count, (part + 1) * count) for part in range(3))
    q, k = (op.rms_norm(q), op.rms_norm(k)) if norms else (q, k)
    q, k, v = (op.permute(x, 0, 2, 1, 3) for x in (q, k, v))
    cosines, sines = (
        net.input((length, size), lambda x: x.uniform_(-1, 1), labels=("length",)) for _ in "cs"
    )
    q, k = (op.rotary(x, cosines, sines) for x in (q, k))
    return merged_heads(op.attention(q, k, v))
