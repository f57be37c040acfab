"""From a list of execution providers to a target and its options."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphkiln._arrays import has_gpu
from graphkiln.onnxruntime._errors import Fail, InvalidArgument, refuse

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Its options are those of compile().
GRAPHKILN = "GraphkilnExecutionProvider"
# ONNX Runtime falls back from these to CUDA.
_TENSORRT = ("TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")

# These tune ONNX Runtime's own memory and choice of kernels.
_HARMLESS_CUDA_OPTIONS = re.compile(
    r"cudnn_.*|tunable_op_.*|gpu_external_.*|arena_extend_strategy|do_copy_in_default_stream"
    r"|enable_cuda_graph|enable_skip_layer_norm_strict_mode|has_user_compute_stream|prefer_nhwc"
    r"|use_ep_level_unified_stream|fuse_conv_bias|sdpa_kernel"
)
_NO_LIMIT = 2**63  # ONNX Runtime spells it as the greatest size_t.

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]

# The options of compile() that install() and set_seed() have given for every session.
process_options: dict[str, Any] = {}


def _offers_gpu() -> bool:
    # A library that is offered CUDA's provider puts its own tensors on the GPU.
    return process_options.get("target", "gpu") == "gpu" and has_gpu()


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _offers_gpu() else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if _offers_gpu() else "CPU"


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made afterwards."""
    process_options["seed"] = seed % 2**64


@dataclass
class Placement:
    """Where a session runs."""

    options: dict[str, Any]  # For compile().
    providers: dict[str, dict[str, str]] = field(default_factory=dict)  # To report, in order.
    stream: int | None = None


def _on_gpu(given: Mapping[str, Any]) -> Placement:
    texts = {"device_id": "0"} | {name: str(value) for name, value in given.items()}
    placement = Placement({"target": "gpu"}, {CUDA: texts, CPU: {}})
    for name, text in texts.items():
        if name == "device_id":
            placement.options["device"] = text
        elif name == "gpu_mem_limit":
            placement.options["memory_limit"] = text if int(text) < _NO_LIMIT else None
        elif name == "use_tf32":
            placement.options["precision"] = "tf32" if text in ("1", "True", "true") else None
        elif name == "user_compute_stream":
            placement.stream = int(text, 0) or None
        elif not _HARMLESS_CUDA_OPTIONS.fullmatch(name):
            refuse(f"the option '{name}' of {CUDA}")
    return placement


def _with_options(
    providers: Providers, provider_options: Sequence[Mapping[Any, Any]] | None
) -> list[tuple[str, Mapping[Any, Any]]]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, found '{providers}'")
    if not provider_options:
        return [(x, {}) if isinstance(x, str) else (x[0], x[1]) for x in providers]
    names = [x for x in providers if isinstance(x, str)]
    if not len(names) == len(providers) == len(provider_options):
        raise InvalidArgument("provider_options must have one dict for each name in providers")
    return list(zip(names, provider_options, strict=True))


def place(
    providers: Providers | None,
    provider_options: Sequence[Mapping[Any, Any]] | None,
    may_fall_back: bool,
) -> Placement:
    """The first provider that is available decides. With none named, the best does."""
    asked = _with_options(providers or get_available_providers(), provider_options)
    placement, missing = None, []
    for name, given in asked:
        if name == CPU:
            placement = Placement({"target": "cpu"}, {CPU: {}})
        elif name == GRAPHKILN:
            texts = {key: str(value) for key, value in given.items()}
            placement = Placement(dict(given), {GRAPHKILN: texts, CPU: {}})
        elif name in (CUDA, *_TENSORRT) and _offers_gpu():
            # Of TensorRT's options, only the device has a meaning here.
            device = {"device_id": given.get("device_id", 0)}
            placement = _on_gpu(given if name == CUDA else {**device, **dict(asked).get(CUDA, {})})
        if placement:
            break
        missing.append(name)
    if missing:
        problem = f"Graphkiln has no {' or '.join(missing)} here, only {get_available_providers()}"
        if not may_fall_back and (placement is None or list(placement.providers) == [CPU]):
            raise Fail(f"{problem}, and the fallback to the CPU is disabled")
        warnings.warn(problem, stacklevel=4)
    return placement or Placement({"target": "cpu"}, {CPU: {}})
