"""The options of a compilation. The engine declares and checks them; this gives them types."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from graphkiln import _core
from graphkiln._core import InputError

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]


class Options(TypedDict, total=False):
    """The keywords that compile(), load() and Generator share. None stands for the default.

    Attributes:
        target: "gpu", "cpu" or "ref". By default the saved one, or else the best that is usable.
        precision: "fp32", "tf32", "fp16" or "bf16". Inputs and outputs keep their types.
        check_overflow: With "fp16", whether each run waits to see if a value has overflowed, and
            is redone if so. True by default.
        fixed_dims: Compiles for only this size of the dimensions with each label.
        use: Forces a kind of GPU kernel for "matmul" or "attention", as in {"matmul": "library"}.
        disable_passes: The optimisations to switch off, such as "fuse_attention".
        exhaustive_tune: On "gpu", the first run at each size times the kernels for it.
        padded_outputs: What outputs hold where the attention mask marks padding: "exact", the
            default, gives what the model computes. "zeros" lets those positions be skipped.
        batch_invariant: Whether a row's outputs must have the same bits alone and in any batch.
        device: Which of the visible GPUs.
        threads: For a run on "cpu". By default one for each usable core.
        memory_limit: The most bytes of weights, activations and outputs that the program may hold.
        timeout: In seconds. After it, the compilation raises Cancelled.
        seed: For the random operators that have none. Without it, their numbers never repeat.
        external_data_folders: Further folders into which the model's external data may lead.
    """

    target: str | None
    precision: str | None
    check_overflow: bool | None
    fixed_dims: Mapping[str, int] | None
    use: Mapping[str, str] | str | None
    disable_passes: Sequence[str] | None
    exhaustive_tune: bool | None
    padded_outputs: str | None
    batch_invariant: bool | None
    device: int | None
    threads: int | None
    memory_limit: int | None
    timeout: float | None
    seed: int | None
    external_data_folders: Paths | None


def as_settings(name: str, value: object) -> list[str]:
    """An option's value in the text form that the engine parses, with an item for each entry."""
    takes_several = _core.option_named(name).is_list
    if value is None:
        return []
    if isinstance(value, str | bytes | os.PathLike):
        return [os.fsdecode(value)]
    if takes_several and isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if takes_several and isinstance(value, Iterable):
        return [text for item in value for text in as_settings(name, item)]
    if takes_several:
        raise InputError(f"{name} must be a list or a dict, found {value!r:.80}")
    return [str(value)]


def set_option(request: _core.Request, name: str, value: object) -> None:
    for text in as_settings(name, value):
        request.set(name, os.fsencode(text))


def make_request(options: Mapping[str, object]) -> _core.Request:
    """Raises InputError for an unknown name or a bad value."""
    request = _core.Request()
    for name, value in options.items():
        set_option(request, name, value)
    return request
