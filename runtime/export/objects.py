"""All of a library's code as one object file. Only its public functions are global, so any two link together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import llvmlite.binding as llvm

from hybrid.codegen.cpu.driver.interpreter import Driver
from hybrid.codegen.cpu.library.systems import System
from hybrid.codegen.cpu.targets import Target, generic_target
from hybrid.runtime.cpu import loader
from hybrid.runtime.export.variants import Kernel

_ATTRIBUTES = "attributes #0 = { "


def object_file(library: str, public: Sequence[str], kernels: Iterable[Kernel], system: System) -> bytes:
    """It is position-independent. Only the kernels use more than the instructions that every CPU has."""
    generic = generic_target(system.arch)

    def compiled_for(text: str, target: Target) -> str:
        features = ",".join(f"+{name}" for name in target.features)
        own = f'uwtable "target-cpu"="{target.model}" "target-features"="{features}" {system.attributes} '
        head = f'target datalayout = "{machine.target_data}"\ntarget triple = "{system.triple}"\n'
        return head + text.replace(_ATTRIBUTES, _ATTRIBUTES + own)

    with loader.lock, llvm.create_context() as context:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(system.triple).create_target_machine(reloc="pic", codemodel="small")
        with machine, llvm.parse_assembly(compiled_for(library, generic), context) as whole:
            whole.link_in(llvm.parse_assembly(compiled_for(Driver(generic).text(), generic), context))
            for kernel in kernels:
                part = llvm.parse_assembly(compiled_for(kernel.text, kernel.target), context)
                part.get_function(kernel.symbol).name = kernel.name
                whole.link_in(part)
            for function in whole.functions:
                if not function.is_declaration and function.name not in public:
                    function.linkage = "internal"
            whole.verify()
            return machine.emit_object(whole)  # type: ignore[no-any-return]
