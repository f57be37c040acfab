"""Inputs and outputs that stay in place from run to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from graphkiln import _core
from graphkiln._arrays import HOST
from graphkiln.onnxruntime import _types
from graphkiln.onnxruntime._errors import InvalidArgument
from graphkiln.onnxruntime._settings import RunOptions
from graphkiln.onnxruntime._values import OrtValue, device_number, moved

if TYPE_CHECKING:
    from graphkiln.onnxruntime._session import InferenceSession


@dataclass
class _BoundOutput:
    device: int
    buffer: OrtValue | None = None  # Without one, each run makes a tensor on `device`.


def _at_address(device: int, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    if not address and 0 not in shape:
        raise InvalidArgument("the buffer's address is null")
    dtype = _types.element_type(element_type)
    return OrtValue(moved(_core.view(address, device, dtype.name, list(shape), dtype), device))


def _overlap(a: OrtValue, b: OrtValue) -> bool:
    if not a.is_tensor() or not b.is_tensor() or a._tensor().device != b._tensor().device:
        return False
    ends = [x.data_ptr() + x.tensor_size_in_bytes() for x in (a, b)]
    return max(a.data_ptr(), b.data_ptr()) < min(ends)


class IOBinding:
    def __init__(self, session: "InferenceSession") -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, _BoundOutput] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_number(device_type, device_id)
        self._inputs[name] = _at_address(device, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = device_number(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = _BoundOutput(device)
        elif element_type is None or shape is None:
            raise InvalidArgument("a buffer_ptr needs its element_type and shape")
        else:
            self.bind_ortvalue_output(name, _at_address(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = _BoundOutput(ortvalue._tensor().device, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [
            bound.buffer or self._results.get(name, OrtValue(None))
            for name, bound in self._outputs.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        # The next run writes a bound buffer again.
        return [
            x.numpy().copy() if x.is_tensor() and x.device_name() == "cpu" else moved(x._data, HOST)
            for x in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a run follows the work on the session's stream."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: outputs are ready when a run returns."""

    def _run(self, session: "InferenceSession", run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        session._require_outputs(self._outputs)
        # A state may be bound as an input and as an output. A program cannot write what it still
        # reads, so such an output is copied into place afterwards.
        in_place = {
            name: bound.buffer._data
            for name, bound in self._outputs.items()
            if bound.buffer and not any(_overlap(bound.buffer, x) for x in self._inputs.values())
        }
        results = session._run(self._inputs, run_options, in_place)
        for name, bound in self._outputs.items():
            if bound.buffer is None:
                self._results[name] = OrtValue(moved(results[name], bound.device))
            elif name not in in_place:
                bound.buffer.update_inplace(OrtValue(results[name]))
