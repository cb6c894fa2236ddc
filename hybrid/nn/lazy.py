"""Layers that learn their count of input features from their first input, or from a loaded state.

Until then their tensors are empty. Afterwards each is an ordinary layer, with the same parameter objects.
"""

from __future__ import annotations

from typing import Any

from hybrid.core.capture import outside_trace
from hybrid.nn import convolution, dense, norms
from hybrid.nn.module import Module
from hybrid.tensors import Tensor


class _Lazy(Module):
    cls_to_become: type[Module]

    def __init_subclass__(cls, **others: Any) -> None:
        super().__init_subclass__(**others)
        if _Lazy in cls.__bases__:
            cls.cls_to_become = cls.__bases__[1]
            cls.__doc__ = f"`{cls.cls_to_become.__name__}` without its first argument, which its first input tells."

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(0, *args, **options)
        self.__arguments = args, options

    def __become(self, features: int) -> None:
        args, options = vars(self).pop("_Lazy__arguments")
        with outside_trace():
            built = self.cls_to_become(features, *args, **options)
            for name, tensor in (self._parameters | self._buffers).items():
                if tensor is not None:
                    tensor.data = getattr(built, name).detach().to(tensor)
        for name in vars(self).keys() & {"in_features", "in_channels", "num_features"}:
            setattr(self, name, features)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def forward(self, input: Tensor, *args: Any, **options: Any) -> Any:
        if isinstance(self, convolution._ConvNd):
            axis = -1 - len(self.kernel_size)
        else:
            axis = -1 if isinstance(self, dense.Linear) else 1
        self.__become(int(input.size(axis)))
        return self.forward(input, *args, **options)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **options: Any) -> None:
        given = state_dict.get(prefix + "weight", state_dict.get(prefix + "running_mean"))
        if given is None or 0 in given.shape:
            return super()._load_from_state_dict(state_dict, prefix, *args, **options)
        first = len(given.shape) == 1 or getattr(self, "transposed", False)
        self.__become(given.shape[0] if first else given.shape[1] * getattr(self, "groups", 1))
        return self._load_from_state_dict(state_dict, prefix, *args, **options)


# fmt: off
class LazyLinear(_Lazy, dense.Linear): ...
class LazyConv1d(_Lazy, convolution.Conv1d): ...
class LazyConv2d(_Lazy, convolution.Conv2d): ...
class LazyConv3d(_Lazy, convolution.Conv3d): ...
class LazyConvTranspose1d(_Lazy, convolution.ConvTranspose1d): ...
class LazyConvTranspose2d(_Lazy, convolution.ConvTranspose2d): ...
class LazyConvTranspose3d(_Lazy, convolution.ConvTranspose3d): ...
class LazyBatchNorm1d(_Lazy, norms.BatchNorm1d): ...
class LazyBatchNorm2d(_Lazy, norms.BatchNorm2d): ...
class LazyBatchNorm3d(_Lazy, norms.BatchNorm3d): ...
# fmt: on
