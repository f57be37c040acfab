"""The back end of torch.compile(model, backend="graphkiln")."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from graphkiln._extras import require
from graphkiln._program import Program, compile

require("onnxscript", "torch")


def traced_value(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def is_state(node: torch.fx.Node) -> bool:
    """Whether a graph's input is a module's parameter or buffer."""
    marks = node.meta.get("tensor_dict", {})
    return (
        isinstance(traced_value(node), torch.nn.Parameter) or "_dynamo_static_input_type" in marks
    )


def is_tensor(node: torch.fx.Node) -> bool:
    """Dynamo passes a Python float, such as a norm's epsilon, as a tensor."""
    is_float = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return isinstance(traced_value(node), torch.Tensor) and not is_float


def as_number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


class Arguments:
    """Sorts a graph's inputs into tensors, sizes of those, and constants."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        values = [traced_value(node) for node in nodes]
        tensors = [i for i, node in enumerate(nodes) if is_tensor(node)]
        self.state = [i for i in tensors if is_state(nodes[i])]
        self.fed = [i for i in tensors if i not in self.state]
        self.open_axes = {
            str(size): (i, axis)
            for i in self.fed
            for axis, size in enumerate(values[i].shape)
            if isinstance(size, torch.SymInt)
        }
        self.shapes = {i: tuple(map(str, values[i].shape)) for i in self.fed}
        others = [i for i in range(len(values)) if i not in tensors]
        self.sizes = {
            i: self.open_axes[str(values[i])] for i in others if str(values[i]) in self.open_axes
        }
        self.numbers = [i for i in others if i not in self.sizes]

    def constants(self, arguments: Sequence[Any]) -> list[Any]:
        """What changes when one of them does."""
        state = [arguments[i] for i in self.state]
        versions = [x._version for x in state if not x.is_inference()]
        numbers = [as_number(arguments[i]) for i in self.numbers]
        return [[x.data_ptr() for x in state], versions, numbers]


class Frozen(torch.nn.Module):
    """A graph that takes only its tensors."""

    def __init__(self, graph: torch.fx.GraphModule, roles: Arguments, given: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.roles, self.count = graph, roles, len(given)
        self.numbers = {
            i: SimpleNamespace(item=partial(float, x.item()))
            if torch.is_tensor(x := given[i])
            else x
            for i in roles.numbers
        }
        for i in roles.state:
            self.register_buffer(f"state{i}", given[i].detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        known = dict(zip(self.roles.fed, tensors, strict=True)) | self.numbers
        known |= {i: getattr(self, f"state{i}") for i in self.roles.state}
        known |= {i: known[owner].shape[axis] for i, (owner, axis) in self.roles.sizes.items()}
        return self.graph(*(known[i] for i in range(self.count)))


def export(graph: torch.fx.GraphModule, roles: Arguments, arguments: Sequence[Any]) -> Any:
    """The ONNXProgram, with the sizes open that are symbols in the graph."""
    sample, shapes = tuple(arguments[i].clone() for i in roles.fed), torch.export.ShapesCollection()
    for i, x in zip(roles.fed, sample, strict=True):
        axes = [axis for axis, size in enumerate(roles.shapes[i]) if size in roles.open_axes]
        shapes[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    module = Frozen(graph, roles, arguments).eval()
    captured = torch.export.export(
        module, sample, dynamic_shapes=shapes.dynamic_shapes(module, sample)
    )
    exported = torch.onnx.export(captured, optimize=False, verbose=False)
    signature = exported.exported_program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise NotImplementedError("it writes to its inputs")
    return exported


class Compiled:
    """Compiles at its first call, and again when a constant has changed."""

    def __init__(self, graph: torch.fx.GraphModule, options: Mapping[str, Any]) -> None:
        self.graph, self.options, self.roles = graph, options, Arguments(graph)
        self.results = [traced_value(node) for node in graph.graph.output_node().args[0]]
        self.constants: list[Any] | None = None
        self.program: Program | None = None
        self.names: list[str] = []

    def build(self, arguments: Sequence[Any]) -> Program:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in self.results):
            raise NotImplementedError(
                "gradients are wanted, and it is for inference; use no_grad()"
            )
        tensors = [arguments[i] for i in self.roles.fed]
        devices = {x.device for x in [*tensors, *self.results] if isinstance(x, torch.Tensor)}
        if not tensors or len(devices) != 1 or tensors[0].device.type not in ("cpu", "cuda"):
            raise NotImplementedError(f"it needs inputs, all on one CPU or GPU, and has {devices}")
        with warnings.catch_warnings(action="ignore"):
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            exported = export(self.graph, self.roles, arguments)
        place = {"target": "gpu", "device": tensors[0].device.index} if tensors[0].is_cuda else {}
        options: dict[str, Any] = {"target": "cpu"} | place | dict(self.options)
        # One message of protobuf's holds 2 GB.
        if sum(arguments[i].nbytes for i in self.roles.state) < 1.9e9:
            return compile(exported.model_proto, **options)
        with tempfile.TemporaryDirectory() as folder:
            exported.save(path := Path(folder) / "model.onnx", external_data=True)
            return compile(path, **options)

    def check(self, program: Program) -> None:
        wanted = [getattr(x, "dtype", None) for x in self.results]
        if len(wanted) != len(program.outputs) or any(
            dtype and str(dtype) != f"torch.{info.dtype}"
            for dtype, info in zip(wanted, program.outputs, strict=True)
        ):
            raise NotImplementedError("its results have other types in ONNX")

    def __call__(self, *arguments: Any) -> Any:
        if self.constants is not None and self.program is None:
            return self.graph(*arguments)
        if (constants := self.roles.constants(arguments)) != self.constants:
            self.constants, self.program = constants, None
            try:
                self.check(program := self.build(arguments))
            except Exception as error:
                cause = str(error.__cause__ or error).strip().splitlines()[0]
                warnings.warn(f"Graphkiln leaves a graph to PyTorch: {cause}", stacklevel=2)
                return self.graph(*arguments)
            self.program, self.names = program, [info.name for info in program.inputs]
        assert self.program
        inputs = {name: arguments[i] for name, i in zip(self.names, self.roles.fed, strict=True)}
        outputs = self.program.run(inputs).values()
        return tuple(
            y if isinstance(traced, torch.Tensor) else y.item()
            for y, traced in zip(outputs, self.results, strict=True)
        )


def backend(
    graph: torch.fx.GraphModule, _examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are those of compile()."""
    return Compiled(graph, options or {}).__call__
