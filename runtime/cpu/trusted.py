"""Starts a saved program from the code that `stored_code.py` put into its file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from hybrid.codegen.cpu.driver.image import Image
from hybrid.codegen.cpu.targets import VECTOR_TARGETS, Target, generic_target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.nodes import Graph
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import jit, loader
from hybrid.runtime.cpu.constants import pack
from hybrid.runtime.cpu.executable import LinkedExecutable, modules_of, schedules_of, wanted_by
from hybrid.runtime.cpu.host import checked_threads, host_arch, host_target, host_targets
from hybrid.runtime.cpu.runner import Linked
from hybrid.runtime.cpu.stored_weights import followed


def targets_by_isa() -> dict[str, Target]:
    return {target.isa: target for target in (*VECTOR_TARGETS, generic_target(host_arch()))}


def manifest_name(target: Target, precision: str) -> str:
    return f"plan.{target.isa}.{sha256(jit.cache_key(precision, target).encode()).hexdigest()}"


def trusted_executable(graph: Graph, tensors: Mapping[str, Array], options: Options) -> LinkedExecutable | None:
    """Unless `isa` is given, it is the best one that the file has code for and this CPU can run."""
    for target in host_targets() if options.isa is None else [host_target(options.isa)]:
        for name in (manifest_name(each, options.precision) for each in (target, targets_by_isa()[target.isa])):
            if name in tensors:
                options = options._replace(isa=target.isa, threads=checked_threads(options.threads))
                return _started(graph, options, json.loads(tensors[name].tobytes()), tensors)
    return None


def _started(graph: Graph, options: Options, manifest: Any, tensors: Mapping[str, Array]) -> LinkedExecutable:
    loader.load_objects({symbol: tensors[each].tobytes() for symbol, each in manifest["objects"].items()})
    threads, scheduled_threads = options.threads or 1, manifest["threads"]
    if start := manifest["start"]:
        image = Image.restored(start["image"])
        wanted = followed(graph, start["recipes"], tensors, start["wanted"])
    else:
        from hybrid.codegen.cpu.driver.translation import translate
        from hybrid.runtime.cpu.planning import planned

        plan, target = planned(graph, options._replace(threads=scheduled_threads)), host_target(options.isa)
        schedules = schedules_of(plan, target, scheduled_threads)
        jit.load(modules_of(schedules), target)  # the passes for int8 go by the CPU, so a kernel may differ here
        image = translate(plan, schedules)
        wanted = wanted_by(image, plan, schedules)
    linked = Linked(image, graph.inputs, threads, *pack(wanted, threads))
    return LinkedExecutable(lambda: graph, options, scheduled_threads, linked)
