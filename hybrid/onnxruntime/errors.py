"""ONNX Runtime's exception classes. Each is also a `hybrid.Error`, and has the original as its cause."""

from __future__ import annotations

from hybrid.ir.base import errors


class Fail(errors.Error):
    """The model does not fit together, or a call's sizes do not fit it."""


class InvalidArgument(errors.Error):
    """An input has the wrong name, type or shape, or holds an index that is out of range."""


class NoSuchFile(errors.Error):
    """The model's file cannot be opened."""


class InvalidProtobuf(errors.Error):
    """The file is no ONNX model, or is damaged."""


class InvalidGraph(errors.Error):
    """The model breaks the standard's rules."""


class NotImplemented(errors.Error):
    """An operator or a setting is not supported."""


class EPFail(errors.Error):
    """The device is missing or cannot do the work."""


class RuntimeException(errors.Error):
    """A call ran out of memory."""


class EngineError(errors.Error):
    """Never raised, but programs name it when they catch errors."""


class NotFound(errors.Error):
    """Never raised, but programs name it when they catch errors."""


_TRANSLATIONS: dict[type[Exception], type[errors.Error]] = {
    errors.UnsupportedError: NotImplemented,
    errors.FormatError: InvalidGraph,
    errors.DeviceError: EPFail,
    errors.OutOfRangeError: InvalidArgument,
    errors.ArgumentError: InvalidArgument,
    errors.ShapeError: Fail,
    errors.DTypeError: Fail,
    MemoryError: RuntimeException,
}
TRANSLATED = tuple(_TRANSLATIONS)


def translated(error: Exception) -> errors.Error:
    """For one of `TRANSLATED`."""
    return next(theirs for ours, theirs in _TRANSLATIONS.items() if isinstance(error, ours))(str(error))
