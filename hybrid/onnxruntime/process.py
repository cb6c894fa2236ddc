"""What concerns all sessions: the providers, the seed and the version."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid import gpu
from hybrid.ir.base.version import __version__
from hybrid.onnxruntime import errors

API_VERSION = "1.32.0"  # of the ONNX Runtime whose interface this is
CPU, GPU = "CPUExecutionProvider", "WebGpuExecutionProvider"

_TUNING_OPTIONS = frozenset({"arena_extend_strategy", "enable_cpu_mem_arena", "use_arena"})


def get_all_providers() -> list[str]:
    """The providers that a session may name."""
    return [CPU, GPU]


def get_available_providers() -> list[str]:
    """The CPU, and then WebGPU if there is a hardware GPU. So passing this list to a session chooses the CPU."""
    return [CPU, GPU] if any(adapter.kind != "software" for adapter in gpu.adapters()) else [CPU]


def chosen_provider(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> str:
    """The first of a session's providers that exists here. No other is ever used, so none may be implied."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise ValueError(f"'providers' should be a sequence of names, got {providers!r}")
    if providers and options is not None and len(options) != len(providers):
        raise ValueError("'providers' and 'provider_options' should be the same length if both are given")
    skipped: list[str] = []
    for number, entry in enumerate(providers or [CPU]):
        settings: Mapping[Any, Any]
        match entry:
            case str(name):
                settings = options[number] if providers and options else {}
            case (str(name), dict(settings)):
                pass
            case _:
                raise ValueError(f"'providers' values must be either strings or (string, dict) tuples, got {entry!r}")
        if name == CPU or (name == GPU and gpu.is_available()):
            if unknown := sorted(settings.keys() - _TUNING_OPTIONS):
                raise errors.NotImplemented(f"{name} does not support the option {unknown[0]!r}")
            if skipped:
                warnings.warn(f"{', '.join(skipped)}: not available, so the session uses {name}", stacklevel=3)
            return name
        skipped.append(name)
    raise errors.EPFail(f"{', '.join(skipped)}: not available; the providers are {CPU} and, with an adapter, {GPU}")


def get_device() -> str:
    """The device of a session that names no provider."""
    return "CPU"


def set_seed(seed: int) -> None:
    """Seeds the random operators of the sessions that are made afterwards. It is `hybrid.manual_seed`."""
    from hybrid.core.generator import manual_seed

    manual_seed(seed)


def get_version_string() -> str:
    """The version of ONNX Runtime whose interface this is."""
    return API_VERSION


def get_build_info() -> str:
    """Says that this is hybrid, and which release."""
    return f"hybrid {__version__}, with the interface of ONNX Runtime {API_VERSION}"


def set_default_logger_severity(level: int) -> None:
    """There is no log, so this only checks the level."""
    if level not in range(5):
        raise RuntimeError(f"expected a severity from 0 to 4, got {level!r}")


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing, since there is no log."""


def disable_telemetry_events() -> None:
    """Does nothing, since there is no telemetry to turn off."""


def enable_telemetry_events() -> None:
    """Does nothing, since there is no telemetry to turn on."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Does nothing, since no provider here needs a library."""
