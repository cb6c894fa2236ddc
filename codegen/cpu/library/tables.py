"""A model as the library's code sees it: records of 64-bit words, whose fields these enums name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from hybrid.codegen.cpu.driver.image import Image
from hybrid.codegen.cpu.library.processors import needed_by
from hybrid.codegen.cpu.library.writing import Module, Symbol, Word, encoded
from hybrid.codegen.cpu.targets import EXTENSIONS, Target
from hybrid.ir.base.dtypes import DTYPES, string
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Size, as_atom
from hybrid.ir.graph.ports import Port

TYPES = (*DTYPES.values(), string)  # the header's `hybrid_type` counts them from 1
ZEROS = -1  # in the place of an offset, for a state's value that is not stored


class Piece(NamedTuple):
    """A part of the weights file, with the two sums that check it."""

    offset: int
    size: int
    total: int
    weighted: int


class Variant(NamedTuple):
    """The model for one instruction set."""

    target: Target
    image: Image
    functions: Mapping[str, str]  # for each of the image's symbols, its name in the library
    constants: Sequence[Piece]  # for each of the image's

    @property
    def name(self) -> str:
        isa = self.target.isa
        return "+".join([isa, *(each for each in EXTENSIONS.get(isa, ()) if each in self.target.features)])


class State(NamedTuple):
    port: Port
    first: Piece | None  # None for zeros
    after_reset: Piece | None


class Model(NamedTuple):
    name: str  # a C identifier
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    states: Sequence[State]
    strings: Sequence[str]
    variants: Sequence[Variant]  # best first
    weights_header: bytes
    weights_size: int
    embedded: bool


class Tensor(IntEnum):
    """The header's `hybrid_tensor`."""

    KIND = 0  # the type in the low half, and the rank in the high half
    SHAPE = 1
    DATA = 2
    BYTES = 3
    LENGTH = 4


class PortField(IntEnum):
    """The header's `hybrid_port`, and then what only the library reads."""

    KIND = 0
    SHAPE = 1
    NAME = 2
    SIZE_NAMES = 3
    ITEM_BYTES = 4
    DESCRIPTION = 5  # such as "input 'x': expected float32[batch, 3]"


class StateField(IntEnum):
    BYTES = 0
    FIRST = 1
    AFTER_RESET = 2


class VariantField(IntEnum):
    """A list is an address, and where a count follows it, that is its length."""

    NAME = 0
    FEATURES = 1
    CODE = 2
    REGISTERS = 3
    FUNCTIONS = 5  # a register and an address, in turn
    CONSTANTS = 7  # a register and an offset, in turn
    PIECES = 9  # the words of each `Piece` that it reads
    ROOMS = 11  # the registers of the driver's
    OUTPUTS = 13  # the words of each `OutputField`
    CHECKS = 14  # for each, its message, and then a name and a register in turn, up to a null
    INDEX_CHECKS = 15


class OutputField(IntEnum):
    """Registers. An output whose size comes from data has the first, and the others have the second."""

    ROOM = 0
    BYTES = 1
    SHAPE = 2
    LENGTH = 3


class Own(IntEnum):
    """The first words of a context. A room is an address and a size, as in the driver."""

    BUSY = 0
    VARIANT = 1
    WEIGHTS = 2
    MAPPED_BYTES = 3
    PROCESS = 4
    REGISTERS = 5  # rooms from here on
    POOL = 7
    WORKSPACE = 9
    LENGTH = 11


class Layout:
    """Where the rest of a context lies."""

    def __init__(self, model: Model) -> None:
        ports = [*model.inputs, *(state.port for state in model.states)]
        self.extents = [size if isinstance(size, int) else 0 for port in ports for size in port.shape]
        self.outputs = Own.LENGTH  # a room for each, and one that keeps the last result while that is an input
        self.states = self.outputs + 4 * len(model.outputs)
        self.dims = self.states + 2 * len(model.states)  # the end of the rooms, and the driver's two arguments
        self.buffers = self.dims + len(self.extents)
        self.length = self.buffers + 1 + len(ports) + len(model.outputs)


class Tables:
    """Lists of the records' addresses."""

    def __init__(self, module: Module, model: Model) -> None:
        self._module, self._model = module, model
        roles = {"input": model.inputs, "output": model.outputs, "state": [state.port for state in model.states]}
        self.counts = {role: len(ports) for role, ports in roles.items()}
        self.ports = {role: module.records(self._port(role, each) for each in ports) for role, ports in roles.items()}
        self.states = module.records(map(_state, model.states))
        self.variants = module.records(map(self._variant, model.variants))
        self.type_names = module.words([module.text(each.name) for each in TYPES])
        self.strings = module.words(map(module.text, model.strings))
        self.string_order = module.words(sorted(range(len(model.strings)), key=lambda n: encoded(model.strings[n])))

    def _port(self, role: str, port: Port) -> list[Word]:
        module = self._module
        return [
            TYPES.index(port.dtype) + 1 | len(port.shape) << 32,
            module.words(size if isinstance(size, int) else -1 for size in port.shape),
            module.text(port.name),
            module.words(0 if isinstance(size, int) else module.text(_spelled(size)) for size in port.shape),
            port.dtype.itemsize,
            module.text(f"{role} {port.name!r}: expected {port.dtype}{list(port.shape)}"),
        ]

    def _variant(self, variant: Variant) -> list[Word]:
        module, image = self._module, variant.image

        def listed(words: Sequence[Word]) -> tuple[Symbol, int]:
            return module.words(words), len(words)

        functions = [(register, Symbol(variant.functions[symbol])) for symbol, register in image.functions.items()]
        constants = [(link[0], piece.offset) for link, piece in zip(image.constants, variant.constants, strict=True)]
        states = (each for state in self._model.states for each in (state.first, state.after_reset) if each)
        outputs = [(0, size, place.shape) if size else (place.base, 0, place.shape) for place, size in image.outputs]
        return [
            module.text(variant.name),
            needed_by(variant.target),
            module.words(image.code),
            *listed(image.registers),
            *listed(_joined(functions)),
            *listed(_joined(constants)),
            *listed(_joined(sorted({*variant.constants, *states}))),
            *listed(image.rooms),
            module.words(_joined(outputs)),
            module.records(self._check(message, image.dims) for message in image.messages),
            module.words(map(module.text, image.index_checks)),
        ]

    def _check(self, message: str, dims: Mapping[str, int]) -> list[Word]:
        """Of the dimensions that hybrid named itself, it lists those that the message has."""
        shown = [name for name in dims if not name.startswith(OWN_DIM_PREFIX) or name in message]
        labels = (self._module.text(f"{', ' if n else ', with '}{name}=") for n, name in enumerate(shown))
        return [self._module.text(message), *_joined(list(zip(labels, map(dims.__getitem__, shown), strict=True))), 0]


def _spelled(size: Size) -> str:
    """A dimension's name as it is, without the quotes that an odd one gets in a formula."""
    return str(atom.args[0] if (atom := as_atom(size)) and atom.kind == "dim" else size)


def _state(state: State) -> list[Word]:
    size = math.prod(each for each in state.port.shape if isinstance(each, int)) * state.port.dtype.itemsize
    return [size, *(piece.offset if piece else ZEROS for piece in (state.first, state.after_reset))]


def _joined(records: Sequence[Sequence[Word]]) -> list[Word]:
    return [word for record in records for word in record]
