"""PyTorch at its best, which is what Graphkiln is compared with."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional

from bench.workloads.kinds import CONVOLUTIONS, Built, Inputs

MOST_IMAGE_CHANNELS = 4


def channels_last(x: Tensor) -> Tensor:
    """The same tensor, with its second axis innermost in memory."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def conv1d_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """As a 2-D convolution of one row, since PyTorch's conv1d always makes its input NCW."""
    for key, across_rows in ("stride", 1), ("padding", 0), ("dilation", 1):
        options[key] = (across_rows, *options[key])
    return functional.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, **options).squeeze(2)


class ChannelsLastConv1d(nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        options = {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")}
        return conv1d_channels_last(x, self.weight, self.bias, **options)


class PatchProjection(nn.Conv2d):
    """A convolution whose windows tile its image, as the one GEMM that it is."""

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.kernel_size
        patches = x.unfold(2, height, height).unfold(3, width, width)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)
        return functional.linear(rows, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def cuts_patches(layer: nn.Module) -> bool:
    return bool(
        type(layer) is nn.Conv2d
        and layer.in_channels <= MOST_IMAGE_CHANNELS
        and layer.kernel_size == layer.stride > (1, 1)
        and (layer.padding, layer.dilation, layer.groups) == ((0, 0), (1, 1), 1)
    )


def is_plain_conv1d(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv1d
        and layer.padding_mode == "zeros"
        and isinstance(layer.padding, tuple)
    )


def convolutions_of(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, CONVOLUTIONS)]


def with_channels_last(model: nn.Module, inputs: Inputs) -> Built:
    """A copy in the layout that cuDNN prefers. The peer is not charged for turning its input.

    In that layout cuDNN can take longer to cut a vision transformer's patches than all the layers
    take, so a GEMM cuts them. A layer changes only its class, as models read its attributes.
    """
    model = copy.deepcopy(model)
    layers = convolutions_of(model)
    for layer in layers:
        if cuts_patches(layer):
            layer.__class__ = PatchProjection
        elif is_plain_conv1d(layer):
            layer.__class__ = ChannelsLastConv1d
            layer.weight.data = channels_last(layer.weight)
        elif layer.weight.dim() > 3:
            layer.weight.data = channels_last(layer.weight)
    if not any(isinstance(layer, PatchProjection) for layer in layers):
        inputs = tuple(channels_last(x) if x.dim() > 3 else x for x in inputs)
    return model, inputs


def layouts(model: nn.Module, inputs: Inputs) -> list[Built]:
    """The model as it is and, if it convolves, a copy that may be faster."""
    if not convolutions_of(model):
        return [(model, inputs)]
    torch.backends.cudnn.benchmark = True
    other, turned = with_channels_last(model, inputs)
    try:
        other(*turned)
    except RuntimeError as error:
        # Some models take views that only a contiguous tensor has.
        if "view size is not compatible" not in str(error):
            raise
        return [(model, inputs)]
    return [(model, inputs), (other, turned)]


def layouts_to_compile(candidates: list[Built]) -> list[Built]:
    """Compiling is slow, so a 16-bit model of images or videos gets only channels last."""
    _, inputs = candidates[-1]
    return candidates[-1:] if inputs[0].dim() > 3 and inputs[0].itemsize == 2 else candidates


def spare_empty_masks() -> None:
    """Given no mask, transformers makes one that hides nothing when it is compiled or captured.

    That keeps attention from its fastest kernel. Only a mask that is given needs this care.
    """
    if masking := sys.modules.get("transformers.masking_utils"):
        is_tracing = masking.is_tracing
        vars(masking)["is_tracing"] = lambda mask: mask is not None and is_tracing(mask)


def compiled(model: nn.Module, inputs: Inputs) -> Callable[[], object]:
    """Through torch.compile, with frozen weights and fixed shapes."""
    # This is what TORCHINDUCTOR_FREEZING=1 sets, and Dynamo reads it as it traces. As an option of
    # torch.compile it reaches only Inductor, which then folds no weights.
    torch._inductor.config.freezing = True
    function = torch.compile(model, dynamic=False)
    function(*inputs)
    return lambda: function(*inputs)


def peak_bytes(model: nn.Module, inputs: Inputs) -> int:
    """The tensors that are alive at the worst moment of an eager run, with no allocator slack."""
    model(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(*inputs)
    resident = sum(x.nbytes for x in (*model.parameters(), *model.buffers(), *inputs))
    return int(resident + torch.cuda.max_memory_allocated() - before)
