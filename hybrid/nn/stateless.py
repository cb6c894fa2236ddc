"""Layers without parameters. Each is one function of `nn.functional`, and takes that function's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hybrid.core.misuse import explaining
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.nn import functional as F
from hybrid.nn.functional.losses import respelled
from hybrid.nn.functional.windows import Ints
from hybrid.nn.module import Module
from hybrid.ops.shapes import flatten
from hybrid.tensors import Tensor

_flatten = explaining(flatten, "flatten")


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    options: inspect.Signature
    modal: bool  # whether the function takes `training`


def _described(function: Callable[..., Tensor], options: list[inspect.Parameter]) -> str:
    summary = " ".join((function.__doc__ or "").partition("\n\n")[0].split())
    settings = ", ".join(f"`{each.replace(annotation=each.empty)}`" for each in options) or "no settings"
    return f"{summary}\n\nThis is `nn.functional.{function.__name__}` as a layer. It takes {settings}."


class FunctionLayer(Module):
    """Calls its function with the input and the layer's attributes, which are that function's other arguments."""

    __call: _Call

    def __init_subclass__(cls, function: Callable[..., Tensor] | None = None, inputs: int = 1, **others: Any) -> None:
        super().__init_subclass__(**others)
        if function is not None:
            parameters = list(inspect.signature(function).parameters.values())[inputs:]
            options = [each for each in parameters if each.name != "training"]
            cls.__call = _Call(function, inspect.Signature(options), len(options) != len(parameters))
            cls.__doc__ = cls.__doc__ or _described(function, options)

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


def _result(layer: FunctionLayer, *inputs: Any, **named: Any) -> Tensor:
    call: _Call = layer._FunctionLayer__call
    arguments = {name: getattr(layer, name) for name in call.options.parameters}
    if call.modal:
        arguments["training"] = layer.training
    return call.function(*inputs, **named, **arguments)


class _Loss(Module):
    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        self.reduction = respelled({"size_average": size_average, "reduce": reduce}).get("reduction", reduction)


class _WeightedLoss(_Loss):
    def __init__(self, weight: Tensor | None = None, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.register_buffer("weight", weight)


class _Several(FunctionLayer):
    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        return _result(self, *inputs, **named)


class _FunctionLoss(_Several, _Loss):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **respelled(options))


class _PairLoss(_FunctionLoss):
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
        fifth_on = zip(("return_indices", "ceil_mode")[: len(args[4:])], args[4:], strict=True)
        super().__init__(*args[:4], **dict(fifth_on), **options)


class _Ranked(Module):
    """A layer over a fixed count of spatial axes, which pads in a fixed mode."""

    __rank: int
    __mode: str

    def __init_subclass__(cls, rank: int = 0, mode: str = "constant", **others: Any) -> None:
        super().__init_subclass__(**others)
        if rank:
            cls.__rank, cls.__mode = rank, mode


def _rank(layer: Module) -> int:
    rank: int = layer._Ranked__rank
    return rank


class _MaxUnpool(_Ranked):
    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        unpool = (F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)[_rank(self) - 1]
        return unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size)


class _Pad(_Ranked):
    def __init__(self, padding: Ints) -> None:
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 2 * _rank(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._Ranked__mode, getattr(self, "value", None))


class _ConstantPad(_Pad):
    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__(padding)
        self.value = value


class Softmax2d(Module):
    """The softmax over an image's channels."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ShapeError(f"Softmax2d: expected 3 or 4 axes, got shape {list(input.shape)}")
        return input.softmax(-3)


class Identity(Module):
    """Gives back its input."""

    def __init__(self, *args: Any, **options: Any) -> None:
        """Takes any arguments, so that it can stand in for any layer's class."""

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Joins a range of axes into one.

    >>> nn.Flatten()(hy.ones(8, 3, 4)).shape
    (8, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        flat: Tensor = _flatten(input, self.start_dim, self.end_dim)
        return flat


class Unflatten(Module):
    """Splits one axis into several."""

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
class SELU(FunctionLayer, function=F.selu): ...
class CELU(FunctionLayer, function=F.celu): ...
class RReLU(FunctionLayer, function=F.rrelu): ...
class Threshold(FunctionLayer, function=F.threshold): ...
class Hardshrink(FunctionLayer, function=F.hardshrink): ...
class Softshrink(FunctionLayer, function=F.softshrink): ...
class Tanhshrink(FunctionLayer, function=F.tanhshrink): ...
class Softsign(FunctionLayer, function=F.softsign): ...
class Hardsigmoid(FunctionLayer, function=F.hardsigmoid): ...
class Hardswish(FunctionLayer, function=F.hardswish): ...
class Mish(FunctionLayer, function=F.mish): ...
class GLU(FunctionLayer, function=F.glu): ...
class Softmin(FunctionLayer, function=F.softmin): ...
class Dropout1d(FunctionLayer, function=F.dropout1d): ...
class Dropout3d(FunctionLayer, function=F.dropout3d): ...
class AlphaDropout(FunctionLayer, function=F.alpha_dropout): ...
class FeatureAlphaDropout(FunctionLayer, function=F.feature_alpha_dropout): ...
class LocalResponseNorm(FunctionLayer, function=F.local_response_norm): ...
class PixelShuffle(FunctionLayer, function=F.pixel_shuffle): ...
class PixelUnshuffle(FunctionLayer, function=F.pixel_unshuffle): ...
class ChannelShuffle(FunctionLayer, function=F.channel_shuffle): ...
class Fold(FunctionLayer, function=F.fold): ...
class Unfold(FunctionLayer, function=F.unfold): ...
class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """`MaxPool2d` for signals of [batch, channels, length]."""
class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The largest element of each window of an image, [batch, channels, height, width].

    It takes `kernel_size`, `stride=None` (the window's size), `padding=0`, `dilation=1`, `return_indices=False` and
    `ceil_mode=False`.

    >>> nn.MaxPool2d(2)(hy.ones(1, 3, 8, 8)).shape
    (1, 3, 4, 4)
    """
class AvgPool1d(_Pool, function=F.avg_pool1d): ...
class AvgPool2d(_Pool, function=F.avg_pool2d): ...
class AdaptiveAvgPool1d(FunctionLayer, function=F.adaptive_avg_pool1d): ...
class AdaptiveAvgPool2d(FunctionLayer, function=F.adaptive_avg_pool2d): ...
class AdaptiveMaxPool1d(FunctionLayer, function=F.adaptive_max_pool1d): ...
class AdaptiveMaxPool2d(FunctionLayer, function=F.adaptive_max_pool2d): ...
class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """`MaxPool2d` for volumes of [batch, channels, depth, height, width]."""
class AvgPool3d(_Pool, function=F.avg_pool3d): ...
class AdaptiveAvgPool3d(FunctionLayer, function=F.adaptive_avg_pool3d): ...
class AdaptiveMaxPool3d(FunctionLayer, function=F.adaptive_max_pool3d): ...
class LPPool1d(FunctionLayer, function=F.lp_pool1d): ...
class LPPool2d(FunctionLayer, function=F.lp_pool2d): ...
class LPPool3d(FunctionLayer, function=F.lp_pool3d): ...
class Upsample(FunctionLayer, function=F.interpolate):
    """Resizes its input, with the arguments of `F.interpolate`.

    >>> nn.Upsample(scale_factor=2, mode="bilinear")(hy.ones(1, 3, 4, 4)).shape
    (1, 3, 8, 8)
    """
class UpsamplingNearest2d(Upsample):
    """`Upsample` with the nearest pixel."""
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)
class UpsamplingBilinear2d(Upsample):
    """Bilinear `Upsample`, with the corners aligned."""
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)

class MaxUnpool1d(_MaxUnpool, rank=1):
    """Puts maxima back where `MaxPool1d` found them, among zeros."""
class MaxUnpool2d(_MaxUnpool, rank=2):
    """Puts maxima back where `MaxPool2d` found them, among zeros."""
class MaxUnpool3d(_MaxUnpool, rank=3):
    """Puts maxima back where `MaxPool3d` found them, among zeros."""
class ZeroPad1d(_Pad, rank=1):
    """Pads the last axis with zeros."""
class ZeroPad2d(_Pad, rank=2):
    """Pads the last two axes with zeros."""
class ZeroPad3d(_Pad, rank=3):
    """Pads the last three axes with zeros."""
class ConstantPad1d(_ConstantPad, rank=1):
    """Pads the last axis with a value."""
class ConstantPad2d(_ConstantPad, rank=2):
    """Pads the last two axes with a value."""
class ConstantPad3d(_ConstantPad, rank=3):
    """Pads the last three axes with a value."""
class ReflectionPad1d(_Pad, rank=1, mode="reflect"):
    """Pads the last axis with a mirror image."""
class ReflectionPad2d(_Pad, rank=2, mode="reflect"):
    """Pads the last two axes with a mirror image."""
class ReflectionPad3d(_Pad, rank=3, mode="reflect"):
    """Pads the last three axes with a mirror image."""
class ReplicationPad1d(_Pad, rank=1, mode="replicate"):
    """Pads the last axis with the edge."""
class ReplicationPad2d(_Pad, rank=2, mode="replicate"):
    """Pads the last two axes with the edge."""
class ReplicationPad3d(_Pad, rank=3, mode="replicate"):
    """Pads the last three axes with the edge."""
class CircularPad1d(_Pad, rank=1, mode="circular"):
    """Pads the last axis by wrapping round."""
class CircularPad2d(_Pad, rank=2, mode="circular"):
    """Pads the last two axes by wrapping round."""
class CircularPad3d(_Pad, rank=3, mode="circular"):
    """Pads the last three axes by wrapping round."""

class MSELoss(_PairLoss, function=F.mse_loss, inputs=2): ...
class L1Loss(_PairLoss, function=F.l1_loss, inputs=2): ...
class HuberLoss(_PairLoss, function=F.huber_loss, inputs=2): ...
class SmoothL1Loss(_PairLoss, function=F.smooth_l1_loss, inputs=2): ...
class BCELoss(_PairLoss, function=F.binary_cross_entropy, inputs=2): ...
class BCEWithLogitsLoss(_PairLoss, function=F.binary_cross_entropy_with_logits, inputs=2): ...
class KLDivLoss(_PairLoss, function=F.kl_div, inputs=2): ...
class NLLLoss(_PairLoss, function=F.nll_loss, inputs=2): ...
class CrossEntropyLoss(_PairLoss, function=F.cross_entropy, inputs=2): ...
class HingeEmbeddingLoss(_PairLoss, function=F.hinge_embedding_loss, inputs=2): ...
class SoftMarginLoss(_PairLoss, function=F.soft_margin_loss, inputs=2): ...
class MultiMarginLoss(_PairLoss, function=F.multi_margin_loss, inputs=2): ...
class MultiLabelMarginLoss(_PairLoss, function=F.multilabel_margin_loss, inputs=2): ...
class MultiLabelSoftMarginLoss(_PairLoss, function=F.multilabel_soft_margin_loss, inputs=2): ...
class PoissonNLLLoss(_PairLoss, function=F.poisson_nll_loss, inputs=2): ...
class GaussianNLLLoss(_FunctionLoss, function=F.gaussian_nll_loss, inputs=3): ...
class MarginRankingLoss(_FunctionLoss, function=F.margin_ranking_loss, inputs=3): ...
class CosineEmbeddingLoss(_FunctionLoss, function=F.cosine_embedding_loss, inputs=3): ...
class TripletMarginLoss(_FunctionLoss, function=F.triplet_margin_loss, inputs=3): ...
class TripletMarginWithDistanceLoss(_FunctionLoss, function=F.triplet_margin_with_distance_loss, inputs=3): ...
class CTCLoss(_FunctionLoss, function=F.ctc_loss, inputs=4): ...
class CosineSimilarity(_Several, function=F.cosine_similarity, inputs=2): ...
class PairwiseDistance(_Several, function=F.pairwise_distance, inputs=2): ...
# fmt: on
