"""From LLVM IR to code in this process. Each module is compiled once, and only that loads LLVM."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import string_at
from functools import cache
from typing import TYPE_CHECKING, Any

from hybrid.codegen.cpu.targets import Target
from hybrid.runtime.base.digests import source_digest
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.host import default_threads, host_arch

if TYPE_CHECKING:
    from hybrid.codegen.cpu.schedules.schedule import Module

_MOST_THREADS = 8  # Python writes modules about as fast as so many compile them
_idle_machines: defaultdict[Target, list[Any]] = defaultdict(list)


@cache
def _llvm() -> Any:
    from llvmlite import binding

    from hybrid.runtime.base.interrupts import deliver_swallowed_interrupts

    deliver_swallowed_interrupts()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _triple(target: Target) -> str:
    """Always for ELF, which the loader reads. Only Windows calls functions in a way of its own."""
    is_windows = sys.platform == "win32" and target.arch == host_arch()
    return f"{target.arch}-{'pc-windows-msvc' if is_windows else 'unknown-none'}-elf"


@contextmanager
def _machine(target: Target) -> Iterator[Any]:
    """One that no other thread is using. They are kept, since the first module of each takes longer."""
    try:
        machine = _idle_machines[target].pop()
    except IndexError:
        machine = _new_machine(target)
    yield machine
    _idle_machines[target].append(machine)


def _new_machine(target: Target) -> Any:
    features = [f"+{name}" for name in target.features]
    if target.arch == "aarch64":  # macOS and Windows keep that register for themselves
        settings = {"codemodel": "small", "reloc": "pic", "features": ",".join([*features, "+reserve-x18"])}
    else:
        settings = {"codemodel": "large", "reloc": "static", "features": ",".join(features)}
    return _llvm().Target.from_triple(_triple(target)).create_target_machine(cpu=target.model, opt=2, **settings)


def generator_digest() -> str:
    return source_digest(["codegen/cpu", "ir", "runtime/cpu"])


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[Any]:
    with _llvm().create_context() as context, _llvm().parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = _triple(target), _data_layout(target)
        parsed.verify()
        yield parsed


@cache
def _data_layout(target: Target) -> str:
    with _machine(target) as machine:
        return str(machine.target_data)


def assembly(module: Module, target: Target) -> str:
    """Works for any target, whether or not this machine can run it."""
    with loader.lock, _parsed(module.text(), target) as parsed, _machine(target) as machine:
        return machine.emit_assembly(parsed)  # type: ignore[no-any-return]


def cache_key(name: str, target: Target) -> str:
    import llvmlite  # a kept program starts without it

    return f"{name} {target} {_triple(target)} {llvmlite.__version__} {generator_digest()}"


def objects_of(modules: Iterable[Module], target: Target) -> dict[str, bytes]:
    """By symbol."""
    objects: dict[str, bytes] = {}
    missing = []
    for module in modules:
        if entry := disk.read(disk.Key(cache_key(module.symbol, target))):
            objects[module.symbol] = entry.note
        else:
            missing.append(module)
    return objects | _compiled(missing, target) if missing else objects


def _compiled(modules: Sequence[Module], target: Target) -> dict[str, bytes]:
    """Each thread writes a module in its turn, and then compiles it beside the others."""
    objects: dict[str, bytes] = {}
    errors: list[BaseException] = []
    pending, writing = deque(modules), threading.Lock()

    def work() -> None:
        try:
            while True:
                with writing:
                    if errors or not pending:
                        return
                    module = pending.popleft()
                    text = module.text()
                with _parsed(text, target) as parsed, _machine(target) as machine:
                    objects[module.symbol] = _object(machine, parsed)
                disk.write(disk.Key(cache_key(module.symbol, target)), objects[module.symbol])
        except BaseException as error:
            errors.append(error)

    with loader.lock, ExitStack() as running:
        _llvm()
        for _ in range(1, min(default_threads(), _MOST_THREADS, len(modules))):
            thread = threading.Thread(target=work)
            with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
                thread.start()
                running.callback(thread.join)
        work()
    if errors:
        raise errors[0]
    return {module.symbol: objects[module.symbol] for module in modules}


def _object(machine: Any, parsed: Any) -> bytes:
    """As `machine.emit_object`, whose lock protects LLVM's global context, which no module of ours is in."""
    ffi = _llvm().ffi
    with ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, parsed, True, error)):
            raise RuntimeError(str(error))
    code = string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def load(modules: Iterable[Module], target: Target) -> None:
    with loader.lock:
        loader.load_objects(objects_of((each for each in modules if each.symbol not in loader.objects), target))
