"""The options of sessions and runs. Each is honoured, cannot change a result, or is refused."""

import re
import threading
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from graphkiln.onnxruntime._errors import refuse

NO_FALLBACK = "session.disable_cpu_ep_fallback"
SHRINKS_ARENAS = "memory.enable_memory_arena_shrinkage"

# These tune ONNX Runtime's own threads, memory and optimiser.
_HARMLESS_SESSION_ENTRIES = re.compile(
    r"session\.((inter|intra)_op[._].*|use_.*|disable_(prepacking|quant_qdq|double_qdq_remover)"
    r"|disable_aot_function_inlining|dynamic_block_base|force_spinning_stop|qdqisint8allowed"
    r"|x64quantprecision|graph_optimizations_loop_level|strict_shape_type_inference"
    r"|allow_released_opsets_only|load_model_format|qdq_matmulnbits_accuracy_level)"
    r"|optimization\.(disable_specified_optimizers|minimal_build_optimizations)|mlas\..*"
)
_HARMLESS_RUN_ENTRIES = ("disable_synchronize_execution_providers", "gpu_graph_id")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry '{key}'")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    """A session reads these when it is made, so they may be changed and used again."""

    intra_op_num_threads: int = 0
    # Each of these two would write a file, so a session refuses them.
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    # None of the rest can change a result.
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _fixed_dims: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        # "0" switches off what Graphkiln does not have.
        if value != "0" and key != NO_FALLBACK and not _HARMLESS_SESSION_ENTRIES.fullmatch(key):
            refuse(f"the session's entry '{key}'")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._fixed_dims[name] = size

    def add_free_dimension_override_by_denotation(self, *_: Any) -> NoReturn:
        refuse("add_free_dimension_override_by_denotation", "override the dimension by its name")

    def add_initializer(self, *_: Any) -> NoReturn:
        refuse("add_initializer")

    def add_external_initializers(self, *_: Any) -> NoReturn:
        refuse("add_external_initializers", "give the path of a model with its external data")

    def register_custom_ops_library(self, *_: Any) -> NoReturn:
        refuse("register_custom_ops_library", "use graphkiln.register_operator")

    def _check(self) -> None:
        if self.enable_profiling:
            refuse("enable_profiling", "use the command 'graphkiln perf'")
        if self.optimized_model_filepath:
            refuse("optimized_model_filepath")


@dataclass(slots=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that were given these options."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _terminated: threading.Event = field(default_factory=threading.Event, repr=False)

    @property
    def terminate(self) -> bool:
        return self._terminated.is_set()

    @terminate.setter
    def terminate(self, value: bool) -> None:
        if value:
            self._terminated.set()
        else:
            self._terminated.clear()

    def add_run_config_entry(self, key: str, value: str) -> None:
        if key != SHRINKS_ARENAS and key not in _HARMLESS_RUN_ENTRIES:
            refuse(f"the run's entry '{key}'")
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, *_: Any) -> NoReturn:
        refuse("add_active_adapter")
