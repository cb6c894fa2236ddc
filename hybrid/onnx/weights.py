"""Tensors stored in a model or beside it, read on first use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.encodings import Bits
from hybrid.ir.base.errors import FormatError
from hybrid.ir.base.pages import paged_empty
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.weights import Stored
from hybrid.onnx.element_types import NARROW, STRING, dtype_of
from hybrid.onnx.limits import check_shape
from hybrid.onnx.wire import Message

# The fields of TensorProto.
_DIMS, _DATA_TYPE, _FLOAT_DATA, _INT32_DATA, _INT64_DATA, _NAME, _RAW_DATA = 1, 2, 4, 5, 7, 8, 9
_STRING_DATA, _DOUBLE_DATA, _UINT64_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 6, 10, 11, 13, 14
_LOCATIONS = 2  # in the model, or external


class ModelFile(NamedTuple):
    """The model's bytes, and its file if it has one. The cache's copy of a model is views, of its external data too."""

    stream: BufferedIOBase | memoryview
    path: Path | None
    copies: Mapping[str, memoryview] = {}


@dataclass(eq=False)
class TensorProto:
    """Its elements are copied, not mapped, so that rewriting the file cannot change a loaded graph."""

    message: Message
    file: ModelFile

    @property
    def name(self) -> str:
        return self.message.text(_NAME)

    @property
    def element_type(self) -> int:
        return self.message.code(_DATA_TYPE)

    @property
    def shape(self) -> tuple[int, ...]:
        check_shape(shape := tuple(self.message.integers(_DIMS)), f"tensor {self.name!r}")
        return shape

    @property
    def texts(self) -> Array | None:
        """The elements, if they are strings."""
        if self.element_type != STRING:
            return None
        shape, texts = self.shape, self.message.texts(_STRING_DATA)
        if len(texts) != math.prod(shape):
            raise FormatError(f"tensor {self.name!r} declares {math.prod(shape):,} elements, but holds {len(texts):,}")
        return np.array(texts, object).reshape(shape)

    @property
    def location(self) -> str:
        """The file of its external data, relative to the model's folder."""
        return self._external_entries().get("location", "")

    def _external_entries(self) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.message.messages(_EXTERNAL_DATA)}

    @cached_property
    def value(self) -> Stored:
        shape, code = self.shape, self.element_type
        count = math.prod(shape)
        if code not in NARROW:
            elements = self._elements(dtype_of(code), count)
            # A byte above 1 would be no valid bool in generated code.
            return Stored((elements.view(np.uint8) != 0 if elements.dtype == bool else elements).reshape(shape))
        bits, dtype = NARROW[code]
        return Stored(self._elements(dtypes.uint8, Bits(bits).nbytes(count)), Bits(bits), TensorType(dtype, shape))

    def _elements(self, dtype: DType, count: int) -> Array:
        if self.message.code(_DATA_LOCATION, _LOCATIONS):
            return self._external(dtype, count)
        if self.message.has(_RAW_DATA):
            span = self.message.spans(_RAW_DATA)[-1]
            return self._read(self.file.stream, span.start, span.stop - span.start, dtype, count)
        values = self._listed(dtype)
        if len(values) != count:
            raise FormatError(f"tensor {self.name!r} declares {count:,} elements, but holds {len(values):,}")
        return values

    def _listed(self, dtype: DType) -> Array:
        match dtype:
            case dtypes.float32:
                return self.message.fixed_array(_FLOAT_DATA, "<f4")
            case dtypes.float64:
                return self.message.fixed_array(_DOUBLE_DATA, "<f8")
            case dtypes.float16 | dtypes.bfloat16:
                return self.message.integer_array(_INT32_DATA).astype(np.uint16).view(dtype.numpy)
        field = {dtypes.int64: _INT64_DATA, dtypes.uint32: _UINT64_DATA, dtypes.uint64: _UINT64_DATA}
        return self.message.integer_array(field.get(dtype, _INT32_DATA)).astype(dtype.numpy)

    def _read(self, stream: BufferedIOBase | memoryview, offset: int, length: int, dtype: DType, count: int) -> Array:
        if length != count * dtype.itemsize:
            raise FormatError(f"tensor {self.name!r} declares {count * dtype.itemsize:,} bytes, but holds {length:,}")
        if isinstance(stream, memoryview):  # the cache's copy never changes
            return np.frombuffer(stream, dtype.numpy, count, offset)
        content = paged_empty((length,), np.dtype(np.uint8))
        stream.seek(offset)
        if stream.readinto(content.data) != length:
            raise FormatError(f"the file shrank while tensor {self.name!r} was read")
        return content.view(dtype.numpy)

    def _external(self, dtype: DType, count: int) -> Array:
        entries, location = self._external_entries(), self.location
        subject = f"the external data {location!r} of tensor {self.name!r}"
        if location in self.file.copies:
            length = count * dtype.itemsize
            return self._read(self.file.copies[location], int(entries.get("offset", 0)), length, dtype, count)
        if self.file.path is None:
            raise FormatError(f"{subject} has no folder to lie in; load the model from its file")
        try:
            path = _beside(self.file.path, location)
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", count * dtype.itemsize))
            if path is not None and path.is_file():
                with path.open("rb") as stream:
                    refuse_lfs_pointer(stream.read(64), "it")
                    if (size := path.stat().st_size) < offset + length or offset < 0:
                        raise FormatError(f"it has {size:,} bytes, too few for {length:,} from byte {offset:,}")
                    return self._read(stream, offset, length, dtype, count)
        except (OSError, ValueError, RuntimeError) as error:
            raise FormatError(f"{subject} cannot be read: {error}") from None
        raise FormatError(f"{subject} is missing" if path else f"{subject} lies outside the model's folder")


def _beside(model: Path, location: str) -> Path | None:
    """The path that `location` names, unless it, or a link on the way, leaves the model's folder.

    A model that is a link has two folders. Download caches are laid out so, with the data linked in the same way.
    """
    path = (model.parent / location).resolve()
    inside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    return path if inside and not Path(location).is_absolute() else None


def may_read(model: Path, location: str) -> bool:
    with suppress(OSError, ValueError, RuntimeError):
        return _beside(model, location) is not None
    return False


def refuse_lfs_pointer(start: bytes, subject: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{subject} is a Git LFS pointer, not the file itself; `git lfs pull` fetches that")
