"""Interleaves a file's rows into the panels of `ir/ops/panels.py`. NumPy takes five times as long as reading them."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Function, module
from hybrid.ir.ops.panels import FORMATS, WIDTH


class Packer(NamedTuple):
    """The module of `void (ptr rows, ptr out, i64 panels, i64 blocks in a row)`, for one format."""

    kind: str

    @property
    def symbol(self) -> str:
        return f"pack_{self.kind}"

    def text(self) -> str:
        f, form = Function(self.symbol, ["ptr", "ptr", "i64", "i64"]), FORMATS[self.kind]
        rows, out, panels, blocks = f.parameters
        for panel in f.loop(0, panels):
            for number in f.loop(0, blocks):
                target = f.at(out, (panel * blocks + number) * (form.nbytes * WIDTH), "i8")
                for column in f.loop(0, WIDTH):
                    source = f.at(rows, ((panel * WIDTH + column) * blocks + number) * form.nbytes, "i8")
                    for start, size, length in form.fields:
                        for byte in range(start, start + length, size):
                            item = f.load(f.at(source, byte, "i8"), f"i{8 * size}")
                            f.store(item, f.at(f.at(target, column, item.element), form.place(byte), "i8"))
                if form.fifth_bits is not None:
                    bits = f.load(place := f.at(target, form.place(form.fifth_bits), "i8"), "i32", WIDTH)
                    # The product spreads four bits over four bytes.
                    quads = (((bits >> 4 * quad & 15) * 0x204081 & 0x01010101) << quad for quad in range(8))
                    f.store(reduce(or_, quads), place)
        return module([(f, None)], 0)
