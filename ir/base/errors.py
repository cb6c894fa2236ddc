"""The error hierarchy. Each class also derives from the built-in that callers would catch."""


class Error(Exception):
    """Base of every error that hybrid raises on purpose."""


class ShapeError(Error, ValueError):
    """Sizes or ranks do not fit the operation."""


class DTypeError(Error, TypeError):
    """An element type does not fit the operation."""


class ArgumentError(Error, TypeError, ValueError):
    """An argument is missing, surplus, unsupported or out of its range."""


class OutOfRangeError(Error, IndexError):
    """An index or an axis lies outside its tensor."""


class AutogradError(Error, RuntimeError):
    """A gradient cannot be computed as asked."""


class TraceError(Error, RuntimeError):
    """The traced function did something that a graph cannot hold."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but hybrid does not implement it."""


class DeviceError(Error, RuntimeError):
    """The target or device is missing, or cannot do the work."""


class FormatError(Error, ValueError):
    """A file or a graph is malformed."""
