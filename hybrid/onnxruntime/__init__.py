"""ONNX Runtime's Python interface over this compiler: `from hybrid import onnxruntime as ort`."""

from hybrid.onnxruntime.descriptions import ModelMetadata, NodeArg
from hybrid.onnxruntime.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from hybrid.onnxruntime.installing import install
from hybrid.onnxruntime.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from hybrid.onnxruntime.process import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from hybrid.onnxruntime.session import InferenceSession
from hybrid.onnxruntime.values import IOBinding, OrtValue

__version__ = API_VERSION

__all__ = [
    "EPFail", "EngineError", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel", "IOBinding",
    "InferenceSession", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelMetadata", "NoSuchFile", "NodeArg",
    "NotFound", "NotImplemented", "OrtValue", "RunOptions", "RuntimeException", "SessionOptions",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers", "get_available_providers",
    "get_build_info", "get_device", "get_version_string", "install", "preload_dlls", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_seed",
]  # fmt: skip
