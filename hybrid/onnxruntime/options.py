"""The settings of a session and of a call. One that could change a result is honoured or refused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from hybrid.ir.base.dtypes import Array
from hybrid.onnxruntime import errors
from hybrid.onnxruntime.values import OrtValue

# Entries that steer only ONNX Runtime's own speed, memory or checks, by how their keys start.
_TUNING_ENTRIES = (
    "session.intra_op", "session.inter_op", "session.force_spinning_stop", "session.dynamic_block_base",
    "session.disable_prepacking", "session.use_env_allocators", "session.use_device_allocator_for_initializers",
    "session.use_ort_model_bytes", "session.strict_shape_type_inference", "session.disable_aot_function_inlining",
    "session.disable_cpu_ep_fallback", "optimization.disable_specified_optimizers",
    "memory.enable_memory_arena_shrinkage", "disable_synchronize_execution_providers",
)  # fmt: skip
# Entries that ask for what happens here anyway.
_MET_ENTRIES = {
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
    "session.x64quantprecision": "1",
    "optimization.enable_gelu_approximation": "0",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
}


class GraphOptimizationLevel(IntEnum):
    """Accepted for `SessionOptions`, but every level compiles alike."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted for `SessionOptions`, but kernels always run one after another, each on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Accepted for `SessionOptions`, but the compiler chooses the order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _checked_entry(key: str, value: str) -> dict[str, str]:
    if not (isinstance(key, str) and isinstance(value, str)):
        raise TypeError(f"expected a key and a value that are strings, got {key!r} and {value!r}")
    if not key.startswith(_TUNING_ENTRIES) and _MET_ENTRIES.get(key) != value:
        raise errors.NotImplemented(f"the setting {key}={value!r} is not supported")
    return {key: value}


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry with the key {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    """A session's settings. `intra_op_num_threads` is its threads, and 0 means all cores. The rest change no result."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Adds one of ONNX Runtime's settings for a session. One that could change a result is refused."""
        self._entries |= _checked_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` set."""
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes a named dimension, which may give faster code."""
        self._sizes[name] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces one of the model's weights."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces weights, so that their external data need not exist."""
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> NoReturn:
        """Raises `NotImplemented`: dimensions can be fixed only by name."""
        raise errors.NotImplemented("dimensions can be fixed only by name")

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Raises `NotImplemented`: such libraries are made for ONNX Runtime itself."""
        raise errors.NotImplemented("libraries of custom operators are made for ONNX Runtime itself")


@dataclass(slots=True, eq=False)
class RunOptions:
    """A call's settings. With `terminate`, it fails at its start or in a loop. The other fields change no result."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Adds one of ONNX Runtime's settings for a call. One that could change a result is refused."""
        self._entries |= _checked_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` set."""
        return _entry(self._entries, key)
