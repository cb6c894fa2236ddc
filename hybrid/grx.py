"""The weight files of the Ruby gem grx-tensor: float64 tensors without names, in the order of assignment."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hybrid.ir.base.errors import ArgumentError, FormatError, ShapeError
from hybrid.nn import Linear, Module, Parameter
from hybrid.nn.tree import in_order_of_assignment
from hybrid.ops.creation import tensor
from hybrid.runtime.base.files import PathLike, as_path, replacing
from hybrid.tensors import Tensor
from hybrid.training.tensor_file import pieces

__all__ = ["load", "save"]

_MAGIC = b"GRX1\0\0\0\0"


class _Slot(NamedTuple):
    name: str
    parameter: Parameter
    transposed: bool  # the gem declares a Linear weight as [out, in], but lays it out as [in, out]


def _assigned(module: Module, prefix: str, seen: set[int]) -> Iterator[_Slot]:
    for name, value in in_order_of_assignment(module):
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Module):
                yield from _assigned(value, f"{prefix}{name}.", seen)
            else:
                yield _Slot(prefix + name, value, isinstance(module, Linear) and name == "weight")


def _slots(model: Module) -> list[_Slot]:
    if not isinstance(model, Module):
        raise ArgumentError(f"expected a module, got {type(model).__name__}")
    return list(_assigned(model, "", {id(model)}))


def save(model: Module, path: PathLike) -> None:
    """Writes the model's parameters. The format has no place for other state, so a model with any is refused."""
    slots = _slots(model)
    if lost := [name for name, value in model.state_dict(keep_vars=True).items() if not isinstance(value, Parameter)]:
        raise ArgumentError(f"a .grx file holds only parameters, and would lose {', '.join(lost)}; use hybrid.save")
    with replacing(path) as stream:
        stream.write(_MAGIC + struct.pack(">I", len(slots)))
        for _, parameter, transposed in slots:
            values = parameter.detach().cpu().numpy()
            stream.write(struct.pack(f">H{values.ndim}IQ", values.ndim, *values.shape, values.size))
            stream.writelines(pieces(values.T if transposed else values, np.dtype("<f8")))


def load(model: Module, path: PathLike) -> None:
    """Sets the model's parameters, converted to their types. If the file does not fit, nothing is changed."""
    slots = _slots(model)
    with as_path(path).open("rb") as stream:
        loaded = _read(stream, slots, path)
    for slot, value in zip(slots, loaded, strict=True):
        slot.parameter.detach().copy_(value)


def _read(stream: BinaryIO, slots: list[_Slot], path: PathLike) -> list[Tensor]:
    """Reads no more than the model has room for."""

    def take(count: int) -> bytes:
        if len(chunk := stream.read(count)) != count:
            raise FormatError(f"{path} is cut short: expected {count} more bytes, got {len(chunk)}")
        return chunk

    def unpack(layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, take(struct.calcsize(layout)))

    if stream.read(len(_MAGIC)) != _MAGIC:
        raise FormatError(f"{path} is no .grx file: it does not start with GRX1")
    if (count := unpack(">I")[0]) != len(slots):
        raise ShapeError(f"{path}: expected {len(slots)} tensors for this model, got {count}")
    loaded = []
    for name, parameter, transposed in slots:
        *shape, size = unpack(f">{unpack('>H')[0]}IQ")
        if shape != list(parameter.shape):
            raise ShapeError(f"{path}: expected shape {list(parameter.shape)} for {name}, got {shape[:8]}")
        if size != parameter.numel():
            raise FormatError(f"{path} is damaged: {name} has shape {shape}, but claims {size} elements")
        values = np.frombuffer(take(8 * size), "<f8")
        loaded.append(tensor(values.reshape(shape[::-1]).T if transposed else values.reshape(shape)).to(parameter))
    if stream.read(1):
        raise FormatError(f"{path} is damaged: more bytes follow the last tensor")
    return loaded
