"""The library's own module: all of it but the driver and the kernels."""

from __future__ import annotations

from hybrid.codegen.cpu.library.calls import Calls
from hybrid.codegen.cpu.library.opening import ROW_BYTES, WEIGHTS, Opening
from hybrid.codegen.cpu.library.systems import System
from hybrid.codegen.cpu.library.tables import Model, Tables
from hybrid.codegen.cpu.library.writing import Module, bytes_literal, write_messages
from hybrid.codegen.cpu.llvm import emitter


def library_text(model: Model, system: System) -> tuple[str, list[str]]:
    """Its IR, and the public functions. Embedded weights are their header and then zeros, for the caller to fill."""
    module = Module()
    tables = Tables(module, model)
    write_messages(module)
    Opening(module, model, tables, system).write()
    Calls(module, model, tables).write()
    system.define_support(module)
    if model.embedded:
        header, zeros = model.weights_header, f"[{model.weights_size - len(model.weights_header)} x i8]"
        value = f"{{[{len(header)} x i8], {zeros}}} {{{bytes_literal(header)}, {zeros} zeroinitializer}}"
        module.definitions.append(f"@{WEIGHTS.name} = private constant {value}, align {ROW_BYTES}")
    kernels = dict.fromkeys(name for each in model.variants for name in each.functions.values())
    declarations = [f"declare void @{name}()" for name in kernels]
    public = [f.name for f, _ in module.functions if "." not in f.name]
    return "\n".join([*module.definitions, *declarations, emitter.module(module.functions, 0)]), public
