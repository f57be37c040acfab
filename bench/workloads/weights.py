"""Gives a model its seeded weights."""

import torch
from torch import nn

from bench.workloads.kinds import Built, Inputs, Workload

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def instantiate(workload: Workload, device: str) -> Built:
    """The workload's module and inputs on `device`, in its precision."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = workload.build()
    model = enliven(model, inputs, workload.norm_bias)
    return model.to(workload.dtype), cast_floats(inputs, workload.dtype)


def enliven(model: nn.Module, inputs: Inputs, norm_bias: float = 0) -> nn.Module:
    """As initialised, biases are zero and norm scales one, which would hide wrong answers."""
    model = model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.normal_(0.0 if "bias" in name else 1.0, 0.1)
        elif not parameter.any():
            parameter.normal_(0.0, 0.02)  # Such as a table of relative positions.
    calibrate_batch_norms(model, inputs, norm_bias)
    return model


def calibrate_batch_norms(model: nn.Module, inputs: Inputs, bias: float) -> None:
    """With the statistics that batch norms start with, activations would die out or blow up."""
    norms = [module for module in model.modules() if isinstance(module, BATCH_NORMS)]
    for norm in norms:
        norm.train().momentum = 1.0
        if norm.affine:
            norm.bias += bias
    if norms:
        model(*inputs)
    model.eval()


def cast_floats(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
