"""The backend of `torch.compile(model, backend="hybrid")`, which PyTorch finds through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition  # type: ignore[import-untyped]
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from hybrid.ir.base.errors import ArgumentError, DeviceError
from hybrid.pytorch import interpreter
from hybrid.pytorch.backend_operators import FUSED
from hybrid.pytorch.backend_programs import Runner
from hybrid.pytorch.backend_views import split_off_views
from hybrid.pytorch.backend_weights import Freezer
from hybrid.pytorch.decomposing import decompositions
from hybrid.runtime.base.backend import Options

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")  # none changes a result
_DEFAULTS = {"isa": None, "threads": None, "precision": "float32", "freezing": None}


def backend(
    module: fx.GraphModule, examples: Sequence[Any], mode: str = "default", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, and its backward pass if it has one.

    `options` may have `isa`, `threads` and `precision`, as for `hybrid.compile`, and `freezing`. With False,
    weights stay inputs even for inference. With True, those in memory that is not PyTorch's are frozen too.
    """
    settings: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    if mode not in _MODES or settings.keys() != _DEFAULTS.keys():
        raise ArgumentError(f"expected a mode of {_MODES} and options of {list(_DEFAULTS)}, got {mode!r} and {options}")
    freezing, ours = settings.pop("freezing"), Options("cpu", **settings)
    function: Callable[..., Any] = aot_autograd(
        fw_compiler=partial(_compiled, ours, False),
        bw_compiler=partial(_compiled, ours, False),
        inference_compiler=partial(_compiled, ours, freezing),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, examples)
    return function


def _compiled(
    options: Options, freezing: bool | None, module: fx.GraphModule, _examples: Sequence[Any]
) -> Callable[..., Any]:
    """Machine code is made at the first call, since the examples have no elements to freeze."""
    for example in (node.meta.get("val") for node in module.graph.nodes):
        if isinstance(example, torch.Tensor) and example.device.type != "cpu":
            raise DeviceError(f"the backend takes and gives tensors on the CPU, got one on {example.device}")
    work, views = split_off_views(module)
    interpreter.require_supported(work, FUSED)
    freezer = Freezer([] if freezing is False else _weights_of(work), partial(Runner, work, options), bool(freezing))
    has_work = bool(work.graph.output_node().args[0])

    def call(inputs: list[Any]) -> Any:
        results = views.forward(inputs, freezer.runner(inputs)(inputs) if has_work else [])
        inputs.clear()  # so that a backward pass frees what was saved for it
        return results

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _weights_of(module: fx.GraphModule) -> list[int]:
    """The positions of the parameters and buffers that the graph reads and leaves as they are."""
    facts: Any = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    return [
        position
        for position in facts.static_input_indices
        if inputs[position].users
        and isinstance(example := inputs[position].meta.get("val"), torch.Tensor)
        and all(isinstance(size, int) for size in example.shape)
        and not facts.input_info[position].mutates_data
    ]
