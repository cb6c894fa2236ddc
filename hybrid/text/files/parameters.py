"""The decoder's parameters, and matching a file's tensors to them. Nothing here builds a module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.ops.gguf_types import RUNNABLE
from hybrid.text.config import Config, LayerSettings
from hybrid.text.files import views
from hybrid.text.files.stored import StoredTensor


class Parameter(NamedTuple):
    layer: int | None
    module: str  # as the families' tables name it
    part: str  # "weight" or "bias"
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """In `Decoder.state_dict`."""
        return self.named(self.module.replace("experts.", "feed."), "layers")

    def named(self, module: str, layers: str) -> str:
        return f"{module}.{self.part}" if self.layer is None else f"{layers}.{self.layer}.{module}.{self.part}"

    @property
    def outputs(self) -> int:
        return self.shape[-2:][0]


def parameters(config: Config) -> Iterator[Parameter]:
    table = config.vocabulary, config.width
    modules: list[tuple[int | None, str, tuple[int, ...]]] = [(None, "embedding", table)]
    if config.learned_positions:
        modules.append((None, "positions", (config.learned_positions, config.width)))
    for number, settings in enumerate(config.layers):
        modules += [(number, module, shape) for module, shape in _layer(config, settings).items()]
    modules += [(None, "norm", (config.width,))] + ([] if config.tied else [(None, "head", table)])
    for layer, module, shape in modules:
        yield Parameter(layer, module, "weight", shape)
        is_layer_norm = len(shape) == 1 and config.norm == "layer"
        if is_layer_norm or (len(shape) == 2 and module.split(".")[-1] in config.biases):
            yield Parameter(layer, module, "bias", shape[:1])


def _layer(config: Config, settings: LayerSettings) -> dict[str, tuple[int, ...]]:
    width, inner = config.width, settings.inner
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
    shapes: dict[str, tuple[int, ...]] = {"attention_norm": (width,), "attention.query": (queries, width)}
    shapes |= {"attention.key": (keys, width), "attention.value": (keys, width), "attention.output": (width, queries)}
    if config.head_norms:
        shapes |= dict.fromkeys(("attention.query_norm", "attention.key_norm"), (config.head_size,))
    if config.after_norms:
        shapes |= dict.fromkeys(("after_attention_norm", "after_feed_norm"), (width,))
    shapes["feed_norm"] = (width,)
    feed = ({"gate": (inner, width)} if config.gated else {}) | {"up": (inner, width), "down": (width, inner)}
    if not settings.experts:
        return shapes | {f"feed.{role}": shape for role, shape in feed.items()}
    shapes["feed.router"] = settings.experts, width
    return shapes | {f"experts.{role}": (settings.experts, *shape) for role, shape in feed.items()}


def by_stored_name(config: Config, names: Mapping[str, str], layers: str) -> dict[str, list[Parameter]]:
    """The parameters that each tensor of a file holds, one after another along the outputs."""
    groups: dict[str, list[Parameter]] = {}
    for each in parameters(config):
        groups.setdefault(each.named(names[each.module], layers), []).append(each)
    return groups


def fused_shape(group: list[Parameter]) -> tuple[int, ...]:
    shape, outputs = group[0].shape, sum(each.outputs for each in group)
    return (outputs,) if len(shape) == 1 else (*shape[:-2], outputs, shape[-1])


def matched(
    tensors: Mapping[str, StoredTensor], groups: Mapping[str, list[Parameter]], source: str
) -> dict[str, StoredTensor]:
    """The decoder's weights. The file must have just the tensors in `groups`."""
    weights = {}
    for name, group in groups.items():
        if (tensor := tensors.get(name)) is None:
            raise FormatError(f"{source} lacks the tensor {name}")
        if tensor.kind not in RUNNABLE:
            supported = ", ".join(RUNNABLE)
            raise UnsupportedError(f"{source} has {name} as {tensor.kind}; the supported types are {supported}")
        if tensor.shape != fused_shape(group):
            raise FormatError(f"{source} has {name} as {tensor.shape}, but its settings call for {fused_shape(group)}")
        start = 0
        for each in group:
            weights[each.name] = views.outputs(tensor, start, start := start + each.outputs)
    if surplus := [name for name in tensors if name not in groups]:
        raise FormatError(f"{source} has tensors that its settings have no place for: {', '.join(surplus[:5]):.300}")
    return weights


def checked(config: Config, source: str) -> Config:
    """Refuses sizes that do not fit each other."""
    if config.heads % config.key_heads:
        raise FormatError(f"{source}: {config.heads} heads cannot share {config.key_heads} heads of keys evenly")
    if config.rotary and config.rotary.size > config.head_size:
        raise FormatError(f"{source}: a head of {config.head_size} elements cannot turn {config.rotary.size} of them")
    if any(each.experts and each.experts < config.chosen_experts for each in config.layers):
        raise FormatError(f"{source}: each token takes {config.chosen_experts} experts, and there are fewer")
    return config
