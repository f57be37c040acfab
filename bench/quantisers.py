"""The ways in which people come by an int8 file. Each takes a model, a sample and an output."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import graphkiln
import numpy as np
import onnx


def by_graphkiln(model: Path, sample: Path, output: Path) -> None:
    graphkiln.quantize(model, output, precision="int8", calibration=sample, target="cpu")


def without_stated_shapes(model: Path) -> onnx.ModelProto:
    """ONNX Runtime's quantiser transposes weights, and then trips over what is stated of them."""
    proto = onnx.load(model)
    del proto.graph.value_info[:]
    return proto


def statically(model: Path, sample: Path, output: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    samples = iter([dict(np.load(sample))])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(
        without_stated_shapes(model),
        output,
        reader,
        per_channel=True,
        activation_type=QuantType.QUInt8,
    )


def dynamically(model: Path, _sample: Path, output: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(without_stated_shapes(model), output, op_types_to_quantize=["MatMul"])


QUANTISERS: dict[str, Callable[[Path, Path, Path], None]] = {
    "graphkiln": by_graphkiln,
    "onnxruntime-static": statically,
    "onnxruntime-dynamic": dynamically,
}
