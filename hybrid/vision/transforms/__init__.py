"""torchvision's transforms, which here take and give our tensors."""

from __future__ import annotations

from typing import Any

import torchvision

from hybrid.vision.calls import pass_on_seed, subclass, taking_ours
from hybrid.vision.transforms import functional as functional

# These only hand a sample to other transforms, which may be the script's own.
_CONTAINERS = ("Compose", "Lambda", "RandomApply", "RandomChoice", "RandomOrder")


def _adapted(kind: Any) -> Any:
    if not (isinstance(kind, type) and "__call__" in dir(kind)):
        return kind
    apply = kind.__call__ if kind.__name__ in _CONTAINERS else taking_ours(kind.__call__)

    def call(self: Any, *args: Any, **options: Any) -> Any:
        pass_on_seed()
        return apply(self, *args, **options)

    return subclass(kind, call, __name__)


globals().update(
    {name: _adapted(each) for name, each in vars(torchvision.transforms).items() if name[0].isupper()},
)
