"""What a saved program carries to start without being lowered or compiled: objects, bytecode and recipes for weights.

A manifest in JSON describes one target. Its name covers the target, the precision, LLVM and the generator, so code is
only ever found for exactly what this release would have compiled.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import combinations
from typing import Any

import numpy as np

from hybrid.codegen.cpu.driver.translation import translate
from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.codegen.cpu.targets import EXTENSIONS, ISAS, Target, generic_target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.graph.nodes import Graph
from hybrid.ir.plan.steps import Plan, Step
from hybrid.runtime.base.backend import Options
from hybrid.runtime.cpu import jit
from hybrid.runtime.cpu.executable import modules_of, schedules_of, wanted_by
from hybrid.runtime.cpu.native import driver_modules
from hybrid.runtime.cpu.planning import planned
from hybrid.runtime.cpu.stored_weights import Recipes
from hybrid.runtime.cpu.trusted import manifest_name, targets_by_isa

_SMALL_BYTES = 1 << 20


def native_tensors(graph: Graph, options: Options, isas: Sequence[str]) -> dict[str, Array]:
    """All that a new process needs to start on each target. This machine need not be able to run them."""
    if not (isinstance(isas, list | tuple) and all(isa in ISAS for isa in isas)):
        raise ArgumentError(f"targets: expected a list out of {', '.join(ISAS)}, got {isas!r}")
    if not isas:
        return {}
    plan, threads, recipes = planned(graph, options), options.threads or 1, Recipes(graph, "plan.constant")
    tensors: dict[str, Array] = {}
    manifests: dict[Target, dict[str, Any]] = {}
    for isa in isas:
        for target, schedules, objects in _variants(plan, targets_by_isa()[isa], threads):
            names = {symbol: f"code.{isa}.{sha256(code).hexdigest()}" for symbol, code in objects.items()}
            tensors |= {names[symbol]: np.frombuffer(code, np.uint8) for symbol, code in objects.items()}
            image = translate(plan, schedules)
            start = {"image": image, "wanted": recipes.refer(wanted_by(image, plan, schedules))}
            manifests[target] = {"objects": names, "threads": threads, "start": start | {"recipes": recipes.entries}}
    # Where rewrites compute most weights anew, those would double the file. Loading then lowers the graph.
    weight_bytes = sum(node.weight.stored_bytes for node in graph.all_nodes() if node.op == "constant")
    small = sum(each.nbytes for each in recipes.tensors.values()) < _SMALL_BYTES + 0.6 * weight_bytes
    for target, manifest in manifests.items():
        text = json.dumps(manifest if small else manifest | {"start": None}, separators=(",", ":"))
        tensors[manifest_name(target, options.precision)] = np.frombuffer(text.encode(), np.uint8)
    return tensors | recipes.tensors if small else tensors


def _variants(
    plan: Plan, basic: Target, threads: int
) -> Iterator[tuple[Target, dict[Step, Schedule], dict[str, bytes]]]:
    """The basic target, and each set of its extensions for which a kernel comes out differently, with their objects."""
    generic, extensions = generic_target(basic.arch), EXTENSIONS.get(basic.isa, ())
    modules = modules_of(schedules := schedules_of(plan, basic, threads))
    driver, objects = jit.objects_of(driver_modules(generic), generic), jit.objects_of(modules, basic)
    yield basic, schedules, driver | objects
    texts = {module.text() for module in modules} if extensions else set()
    for chosen in (each for count in range(len(extensions), 0, -1) for each in combinations(extensions, count)):
        target = basic._replace(features=(*basic.features, *chosen))
        modules = modules_of(schedules := schedules_of(plan, target, threads))
        if changed := jit.objects_of([each for each in modules if each.text() not in texts], target):
            yield target, schedules, driver | {x.symbol: changed.get(x.symbol) or objects[x.symbol] for x in modules}
        elif chosen == extensions:
            return
