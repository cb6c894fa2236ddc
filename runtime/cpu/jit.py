"""From LLVM IR to code in this process. Each module is compiled once, and only that loads LLVM."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from hybrid.codegen.cpu.targets import Target
from hybrid.runtime.base.digests import source_digest
from hybrid.runtime.cpu import cache as disk
from hybrid.runtime.cpu import loader
from hybrid.runtime.cpu.host import host_arch

if TYPE_CHECKING:
    from hybrid.codegen.cpu.schedules.schedule import Module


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


@cache
def _machine(target: Target) -> Any:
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
    with loader.lock, _llvm().create_context() as context, _llvm().parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = _triple(target), _data_layout(target)
        parsed.verify()
        yield parsed


@cache
def _data_layout(target: Target) -> str:
    return str(_machine(target).target_data)


def assembly(module: Module, target: Target) -> str:
    """Works for any target, whether or not this machine can run it."""
    with _parsed(module.text(), target) as parsed:
        return _machine(target).emit_assembly(parsed)  # type: ignore[no-any-return]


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
    """While LLVM compiles one module, for which it needs no GIL, another thread writes the next."""
    from concurrent.futures import ThreadPoolExecutor

    objects = {}
    with ThreadPoolExecutor(1) as writer:
        ahead: Callable[[], str] | None = None
        for module, following in zip_longest(modules, modules[1:]):
            with _parsed((ahead or module.text)(), target) as parsed:
                machine, ahead = _machine(target), None
                with suppress(RuntimeError):  # Python starts no thread once it has begun to exit
                    ahead = writer.submit(following.text).result if following else None
                objects[module.symbol] = machine.emit_object(parsed)
            disk.write(disk.Key(cache_key(module.symbol, target)), objects[module.symbol])
    return objects


def load(modules: Iterable[Module], target: Target) -> None:
    with loader.lock:
        loader.load_objects(objects_of((each for each in modules if each.symbol not in loader.objects), target))
