"""What a call assigns to a module's buffers and attributes. `torch.export` would drop most of it without a word."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

# Hooks are put back with the rest, since a model may note in a flag that it has added them.
_MODULES_OWN = {name for name in vars(torch.nn.Module()) if "hooks" not in name}
_NUMBERS = (torch.Tensor, tuple, int, float, torch.SymInt, type(None))


class Assignments:
    """Notes what the modules hold before a call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = [(path, each, dict(each._buffers), _attributes(each)) for path, each in model.named_modules()]

    def write_to_buffers(self) -> None:
        """Turns `self.h = x` into `self.h.copy_(x)`, which becomes state, where the two have one type."""
        assigned = [
            (module, name, old, new.clone())
            for _, module, buffers, _ in self._modules
            for name, old in buffers.items()
            if (new := module._buffers.get(name)) is not old and _alike(old, new)
        ]
        for module, name, old, new in assigned:
            module._buffers[name] = old.copy_(new)

    def others(self) -> Iterator[str]:
        """The names of all else that has changed, and that a later call could see."""
        for path, module, buffers, attributes in self._modules:
            if isinstance(module, torch.nn.RNNBase):  # it lists its weights anew when export stands in for them
                continue
            old, new = buffers | attributes, module._buffers | _attributes(module)
            yield from (f"{path}.{name}".lstrip(".") for name in new if not _same(old.get(name), new[name]))

    def undo(self) -> None:
        for _, module, buffers, attributes in self._modules:
            module._buffers.clear()
            module._buffers.update(buffers)
            for name in _attributes(module).keys() - attributes.keys():
                del vars(module)[name]
            for name, old in attributes.items():
                vars(module)[name] = old.restored() if isinstance(old, _Container) else old


class _Container:
    """A list or a dictionary, and what it held."""

    def __init__(self, live: Any) -> None:
        self.live, self.held = live, live.copy()

    def restored(self) -> Any:
        if not _same(self, _Container(self.live)):
            self.live.clear()
            (self.live.extend if isinstance(self.live, list) else self.live.update)(self.held)
        return self.live


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Those that can carry numbers from one call to the next."""
    own = {name: x for name, x in vars(module).items() if name not in _MODULES_OWN}
    kept = {name: _Container(x) for name, x in own.items() if type(x) in (list, dict, OrderedDict)}
    return kept | {name: x for name, x in own.items() if isinstance(x, _NUMBERS)}


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, _Container) and isinstance(new, _Container):
        a, b = (each.held if isinstance(each.held, list) else each.held.values() for each in (old, new))
        return list(map(id, a)) == list(map(id, b))
    return old is new or (type(old) in (int, float) and type(new) is type(old) and old == new)


def _alike(old: Any, new: Any) -> bool:
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)) or old.dtype != new.dtype:
        return False
    return all(isinstance(size, int) for size in new.shape) and old.shape == new.shape
