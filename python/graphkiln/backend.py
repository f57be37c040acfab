"""Graphkiln as an onnx.backend. The device "CUDA" is the target gpu, and "CPU" the target cpu."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import graphkiln

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, program: graphkiln.Program) -> None:
        self.program = program

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self.program.inputs]
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(names):
                raise graphkiln.InputError(f"the inputs are {names}, found {len(values)} values")
            inputs = dict(zip(names, values, strict=False))
        results = self.program.run(inputs, **kwargs)
        names = [info.name for info in self.program.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """Further arguments go to graphkiln.compile()."""
        kind, _, number = device.partition(":")
        if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
            raise graphkiln.InputError(f"the device must be CPU, CUDA or CUDA:N, found '{device}'")
        # ONNX's test runner passes its tolerances along.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        options = {
            "target": "gpu" if kind == "CUDA" else "cpu",
            "device": int(number or 0),
        } | options
        return _Prepared(graphkiln.compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        is_known = onnx.defs.has(node.op_type, node.domain)
        newest = onnx.defs.get_schema(node.op_type, node.domain).since_version if is_known else 1
        opset = kwargs.pop("opset_version", newest)
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(
                onnx.helper.make_node("Identity", ["x"], ["y"]), [0], device, opset_version=16
            )
        except (graphkiln.InputError, graphkiln.SystemFailure):
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
