"""Puts object code into this process without LLVM, which takes longer to load than a kept program takes to start.

Objects are ELF on every system, and come from `jit.py` alone. So there are only code and constants, and the few
relocations of its settings. Their numbers and formulas are those of the x86-64 and AArch64 supplements to ELF.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Mapping
from typing import NamedTuple

from hybrid.ir.base.errors import DeviceError
from hybrid.runtime.cpu.code_memory import LIBRARIES, reserve, seal

_HEADER = struct.Struct("<40xQ12xH")  # where the sections are listed, and how many
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")  # name, binding and type, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, type, symbol, addend
_WORD, _ADDRESS = struct.Struct("<I"), struct.Struct("<Q")
_CONTENT, _SYMBOLS, _RELOCATIONS, _IS_LOADED = 1, 2, 4, 0x2  # three types of section, and a flag

_ABSOLUTE = (1, 257)  # x86-64 has no other in its large code model; the rest are AArch64's
_RELATIVE, _PAGE, _BRANCHES, _SLOT_PAGE, _SLOT_IN_PAGE = 261, 275, (282, 283), 311, 312
_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, _SLOT_IN_PAGE: 3}  # each with its shift
# For a symbol that may lie far off: `ldr x16, 8; br x16`, and then the slot with its address.
_STUB, _STUB_CODE, _SLOT = struct.Struct("<IIQ"), (0x58000050, 0xD61F0200), 8

lock = threading.RLock()
objects: dict[str, bytes] = {}  # all that are loaded, by the symbol of their module
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit the loader or LLVM in the middle of a call
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Object:
    """It appends its sections to the image, and room for a stub for each of its symbols."""

    def __init__(self, code: bytes, image: bytearray) -> None:
        start, count = _HEADER.unpack_from(code)
        self._code = code
        self._sections = list(map(_Section._make, _SECTION.iter_unpack(code[start : start + count * _SECTION.size])))
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if section.type == _CONTENT and section.flags & _IS_LOADED:
                self._starts[number] = _append(image, self._content(section), max(section.alignment, 1))
        (table,) = (each for each in self._sections if each.type == _SYMBOLS)
        names = self._content(self._sections[table.link])
        self._symbols = [
            (names[name : names.index(0, name)].decode() if kind >> 4 else "", section, offset)  # local ones: no name
            for name, kind, section, offset in _SYMBOL.iter_unpack(self._content(table))
        ]
        self._stubs = _append(image, bytes(_STUB.size * len(self._symbols)), _STUB.size)

    def _content(self, section: _Section) -> bytes:
        return self._code[section.offset : section.offset + section.size]

    def exports(self, base: int) -> dict[str, int]:
        return {name: base + self._starts[section] + at for name, section, at in self._symbols if name and section}

    def relocate(self, image: bytearray, base: int, neighbours: Mapping[str, int]) -> None:
        for table in (each for each in self._sections if each.type == _RELOCATIONS and each.info in self._starts):
            for offset, kind, number, addend in _RELOCATION.iter_unpack(self._content(table)):
                (name, section, at), place = self._symbols[number], self._starts[table.info] + offset
                value = base + self._starts[section] + at if section else neighbours.get(name) or _outside(name)
                if kind in _ABSOLUTE:
                    _ADDRESS.pack_into(image, place, value + addend)
                    continue
                if kind in (_SLOT_PAGE, _SLOT_IN_PAGE) or (kind in _BRANCHES and not section):
                    _STUB.pack_into(image, stub := self._stubs + number * _STUB.size, *_STUB_CODE, value)
                    value = base + stub + (0 if kind in _BRANCHES else _SLOT)
                bits = _operand_bits(kind, value + addend, base + place)
                _WORD.pack_into(image, place, _WORD.unpack_from(image, place)[0] | bits)


def _append(image: bytearray, content: bytes, alignment: int) -> int:
    image += bytes(-len(image) % alignment) + content
    return len(image) - len(content)


def _operand_bits(kind: int, value: int, place: int) -> int:
    """Both addresses lie in one image, and a branch stays in its object, so each distance is within reach."""
    if kind in _BRANCHES:
        return (value - place) >> 2 & 0x3FFFFFF
    if kind in (_PAGE, _SLOT_PAGE):
        pages = (value >> 12) - (place >> 12)
        return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _IN_PAGE:
        return (value & 0xFFF) >> _IN_PAGE[kind] << 10
    if kind == _RELATIVE:
        return (value - place) & 0xFFFFFFFF
    raise DeviceError(f"cannot load code with a relocation of type {kind}")


def _outside(name: str) -> int:
    """A function of an earlier module, of Python, or of the C library."""
    if name in _addresses:
        return _addresses[name]
    for library in LIBRARIES:
        try:
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
        except AttributeError:
            continue
    raise DeviceError(f"generated code calls {name}, which this system's C library lacks")


def load_objects(wanted: Mapping[str, bytes]) -> None:
    """By the symbol of its module. Each is loaded once, and stays."""
    with lock:
        if not (missing := {symbol: code for symbol, code in wanted.items() if symbol not in objects}):
            return
        image = bytearray()
        parts = [_Object(code, image) for code in missing.values()]
        base = reserve(len(image))
        exports = {name: address for part in parts for name, address in part.exports(base).items()}
        for part in parts:
            part.relocate(image, base, exports)
        seal(base, bytes(image))
        _addresses.update(exports)
        objects.update(missing)


def address(symbol: str) -> int:
    """Of a function in a loaded module."""
    return _addresses[symbol]
