"""torchvision's second set of transforms, which here take and give our tensors.

Those inside a `Compose` hand on PyTorch's tensors, which tell an image from a mask.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torchvision.transforms import v2

from hybrid.vision.calls import pass_on_seed, subclass, taking_ours

_is_inside: ContextVar[bool] = ContextVar("inside a transform", default=False)


def _adapted(kind: Any) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, v2.Transform)):
        return kind
    apply = taking_ours(kind.__call__)

    def call(self: Any, *inputs: Any) -> Any:
        if _is_inside.get():
            return kind.__call__(self, *inputs)
        pass_on_seed()
        token = _is_inside.set(True)
        try:
            return apply(self, *inputs)
        finally:
            _is_inside.reset(token)

    return subclass(kind, call, __name__)


globals().update({name: _adapted(each) for name, each in vars(v2).items() if name[0].isupper()})
