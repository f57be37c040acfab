"""Finds the heavy layers of a workload, as lines of a table of cases. Nothing is computed."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.roofline import H100
from bench.sweep.cases import Case
from bench.workloads.kinds import Workload

Sizes = int | Sequence[int]


def line_of(*words: object, **options: tuple[object, object]) -> str:
    """Each option comes with its default, and is left out where it equals that."""

    def spelled(word: object) -> str:
        return "x".join(map(str, word)) if isinstance(word, tuple | list) else str(word)

    changed = [f"{key}={spelled(x)}" for key, (x, default) in options.items() if x != default]
    return " ".join([*map(spelled, words), *changed])


def shortened(sizes: Sizes) -> Sizes:
    return sizes if isinstance(sizes, int) else sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def as_tokens(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape) if x.dim() < 4 else (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])


# These have the parameters of the PyTorch functions that they describe.


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
) -> str:
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    kernel = shortened(weight.shape[2:])
    pads = {"valid": 0, "same": None}[padding] if isinstance(padding, str) else shortened(padding)
    return line_of(
        *("conv", input.shape, channels, kernel),
        stride=(shortened(stride), 1),
        padding=(pads, pads if kernel == 1 and not pads else None),
        dilation=(shortened(dilation), 1),
        groups=(groups, 1),
        transposed=(int(transposed), 0),
        bias=(int(bias is not None), 1),
    )


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> str:
    return conv(input, weight, bias, stride, padding, dilation, groups, transposed=True)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    return line_of("linear", as_tokens(input), weight.shape[0], bias=(int(bias is not None), 1))


def matmul(left: Tensor, right: Tensor) -> str | None:
    if min(left.dim(), right.dim()) < 2:
        return None
    if right.dim() == 2:
        return linear(left, right.T)
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return line_of("matmul", (*batch, *left.shape[-2:]), right.shape[-1])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **_: object,
) -> str:
    bias = None
    if attn_mask is not None:
        is_mask = attn_mask.dtype == torch.bool or attn_mask.shape[-2] == 1
        is_shared = attn_mask.dim() < query.dim() or attn_mask.shape[0] == 1
        bias = "padding" if is_mask else "learned" if is_shared else "dense"
    return line_of(
        "attention",
        (math.prod(query.shape[:-3]), *query.shape[-3:]),
        keys=(key.shape[-2], query.shape[-2]),
        kv_heads=(key.shape[-3], query.shape[-3]),
        bias=(bias, None),
        causal=(int(is_causal), 0),
    )


def layer_norm(input: Tensor, *_: object, **__: object) -> str:
    return line_of("layer_norm", as_tokens(input))


def group_norm(input: Tensor, num_groups: int, *_: object, **__: object) -> str:
    return line_of("group_norm", input.shape, num_groups)


DESCRIBERS: dict[object, Callable[..., str | None]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), conv),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), conv_transpose
    ),
    **dict.fromkeys((torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__), matmul),
    functional.linear: linear,
    functional.scaled_dot_product_attention: attention,
    functional.layer_norm: layer_norm,
    functional.group_norm: group_norm,
}


class LayerCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(
        self, function: Any, types: object, operands: Any = (), options: Any = None
    ) -> Any:
        call = partial(function, *operands, **(options or {}))
        if function is Tensor.__bool__ and operands[0].is_meta:
            return False  # The tensor has no data. Models ask such things as "is nothing masked?"
        if function in DESCRIBERS and (line := DESCRIBERS[function](*call.args, **call.keywords)):
            self.counts[line] += 1
        return call()


def heavy_layers(workload: Workload, least_share: float) -> list[str]:
    """Those whose calls together have that share of all the layers' time at the roofline."""
    with torch.device("meta"), torch.no_grad():
        model, inputs = workload.build()
        with LayerCounter() as counter:
            model.eval()(*inputs)
    times = {}
    for line, count in counter.counts.items():
        net = Case(line, "").net("gpu")
        times[line] = count * H100.least_ms(net.flops, net.least_bytes)
    return [line for line, time in times.items() if time >= least_share * sum(times.values())]
