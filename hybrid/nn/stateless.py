"""Layers without parameters. Each is one function of `nn.functional`, and takes that function's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hybrid.core.misuse import explaining
from hybrid.ir.base.errors import ArgumentError
from hybrid.nn import functional as F
from hybrid.nn.module import Module
from hybrid.ops.shapes import flatten
from hybrid.tensors import Tensor

_flatten = explaining(flatten, "flatten")


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    options: inspect.Signature
    modal: bool  # whether the function takes `training`


class FunctionLayer(Module):
    """Calls its function with the input and the layer's attributes, which are that function's other arguments."""

    __call: _Call

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, inputs: int = 1, **others: Any) -> None:
        super().__init_subclass__(**others)
        if function is not None:
            parameters = list(inspect.signature(function).parameters.values())[inputs:]
            options = [each for each in parameters if each.name != "training"]
            cls.__call = _Call(function, inspect.Signature(options), len(options) != len(parameters))

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            bound = self.__call.options.bind(*args, **options)
        except TypeError as error:
            raise ArgumentError(f"{type(self).__name__}{self.__call.options}: {error}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if isinstance(value, Tensor) or (value is None and name in ("weight", "pos_weight")):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, input: Tensor) -> Tensor:
        return _result(self, input)

    def extra_repr(self) -> str:
        defaults = {name: each.default for name, each in self.__call.options.parameters.items()}
        values = {name: getattr(self, name) for name in defaults if name not in self._buffers}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value != defaults[name])


def _result(layer: FunctionLayer, *inputs: Tensor) -> Tensor:
    call: _Call = layer._FunctionLayer__call
    arguments = {name: getattr(layer, name) for name in call.options.parameters}
    if call.modal:
        arguments["training"] = layer.training
    return call.function(*inputs, **arguments)


class PairLayer(FunctionLayer):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return _result(self, input, target)


class _Pool(FunctionLayer):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if vars(self)["stride"] is None:
            self.stride = vars(self)["kernel_size"]


class _MaxPool(_Pool):
    """PyTorch's layer, unlike its function, has `return_indices` in fifth place."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if any(args[4:5]) or options.pop("return_indices", False):
            raise ArgumentError(f"{type(self).__name__}: return_indices is not supported")
        super().__init__(*args[:4], *args[5:], **options)


class Identity(Module):
    def __init__(self, *args: Any, **options: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer's class."""

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        flat: Tensor = _flatten(input, self.start_dim, self.end_dim)
        return flat


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


# fmt: off
class ReLU(FunctionLayer, function=F.relu): ...
class ReLU6(FunctionLayer, function=F.relu6): ...
class LeakyReLU(FunctionLayer, function=F.leaky_relu): ...
class Hardtanh(FunctionLayer, function=F.hardtanh): ...
class ELU(FunctionLayer, function=F.elu): ...
class GELU(FunctionLayer, function=F.gelu): ...
class SiLU(FunctionLayer, function=F.silu): ...
class Sigmoid(FunctionLayer, function=F.sigmoid): ...
class LogSigmoid(FunctionLayer, function=F.logsigmoid): ...
class Softplus(FunctionLayer, function=F.softplus): ...
class Tanh(FunctionLayer, function=F.tanh): ...
class Softmax(FunctionLayer, function=F.softmax): ...
class LogSoftmax(FunctionLayer, function=F.log_softmax): ...
class Dropout(FunctionLayer, function=F.dropout): ...
class Dropout2d(FunctionLayer, function=F.dropout2d): ...
class MaxPool1d(_MaxPool, function=F.max_pool1d): ...
class MaxPool2d(_MaxPool, function=F.max_pool2d): ...
class AvgPool1d(_Pool, function=F.avg_pool1d): ...
class AvgPool2d(_Pool, function=F.avg_pool2d): ...
class AdaptiveAvgPool1d(FunctionLayer, function=F.adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(FunctionLayer, function=F.adaptive_avg_pool2d): ...
class AdaptiveMaxPool1d(FunctionLayer, function=F.adaptive_max_pool1d): ...
class AdaptiveMaxPool2d(FunctionLayer, function=F.adaptive_max_pool2d): ...
class Upsample(FunctionLayer, function=F.interpolate):
    """Resizes its input, with the arguments of `F.interpolate`."""

class MSELoss(PairLayer, function=F.mse_loss, inputs=2): ...
class L1Loss(PairLayer, function=F.l1_loss, inputs=2): ...
class HuberLoss(PairLayer, function=F.huber_loss, inputs=2): ...
class SmoothL1Loss(PairLayer, function=F.smooth_l1_loss, inputs=2): ...
class BCELoss(PairLayer, function=F.binary_cross_entropy, inputs=2): ...
class BCEWithLogitsLoss(PairLayer, function=F.binary_cross_entropy_with_logits, inputs=2): ...
class KLDivLoss(PairLayer, function=F.kl_div, inputs=2): ...
class NLLLoss(PairLayer, function=F.nll_loss, inputs=2): ...
class CrossEntropyLoss(PairLayer, function=F.cross_entropy, inputs=2): ...
class CosineSimilarity(PairLayer, function=F.cosine_similarity, inputs=2): ...
class PairwiseDistance(PairLayer, function=F.pairwise_distance, inputs=2): ...
# fmt: on
