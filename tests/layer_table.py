"""Every layer, as `make(nn)` for either library, with the shapes of its inputs. The first axis is the batch."""

import importlib
import operator
from typing import NamedTuple

import numpy as np

from tests.op_table import Index, Mask


class Layer(NamedTuple):
    name: str
    make: object
    shapes: list
    call: object = lambda layer, *inputs: layer(*inputs)

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        return [_array(shape, dtype, rng) for shape in self.shapes]


def _array(shape, dtype, rng):
    if isinstance(shape, Index):
        return rng.integers(shape.low, shape.limit, shape.shape)
    if isinstance(shape, Mask):  # True hides, and the first key always stays
        return (rng.random(shape.shape) < 0.4) & (np.arange(shape.shape[-1]) > 0)
    return rng.standard_normal(shape).astype(dtype)


def plain(name, shape, *args, **options):
    label = " ".join([name, *map(str, args), *(f"{key}={value}" for key, value in options.items())])
    return Layer(label, lambda nn: getattr(nn, name)(*args, **options), [shape])


def encoder(nn, **options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)


IMAGE, SIGNAL, SEQUENCE, ROWS = (3, 4, 7, 6), (3, 4, 9), (3, 5, 8), (3, 8)
ACTIVATIONS = "ReLU ReLU6 LeakyReLU Hardtanh ELU GELU SiLU Sigmoid LogSigmoid Softplus Tanh Identity Flatten"

# fmt: off
LAYERS = [
    *(plain(name, SEQUENCE) for name in ACTIVATIONS.split()),
    plain("LeakyReLU", ROWS, 0.2), plain("GELU", ROWS, "tanh"), plain("Softmax", SEQUENCE, 1),
    plain("LogSoftmax", ROWS, dim=-1), plain("Unflatten", ROWS, 1, (2, 4)), plain("Dropout", ROWS, 0.0),
    plain("Linear", SEQUENCE, 8, 3), plain("Linear", ROWS, 8, 3, bias=False),
    plain("Embedding", Index((3, 9), 5), 5, 4), plain("Embedding", Index((3, 9), 5), 5, 4, padding_idx=-2),
    plain("Conv1d", SIGNAL, 4, 6, 3, stride=2, padding=1), plain("Conv1d", SIGNAL, 4, 2, 4, padding="same"),
    plain("Conv2d", IMAGE, 4, 6, 3, padding=1), plain("Conv2d", IMAGE, 4, 6, (3, 2), (2, 1), dilation=2, groups=2),
    plain("Conv2d", IMAGE, 4, 4, 3, padding=(1, 2), groups=4, bias=False, padding_mode="reflect"),
    plain("ConvTranspose1d", SIGNAL, 4, 3, 3, 2), plain("ConvTranspose2d", IMAGE, 4, 6, 3, 2, 1, 1, 2),
    plain("MaxPool1d", SIGNAL, 2), plain("MaxPool2d", IMAGE, 2), plain("MaxPool2d", IMAGE, 3, 2, 1, ceil_mode=True),
    plain("AvgPool1d", SIGNAL, 3, 2), plain("AvgPool2d", IMAGE, 3, 2, 1, count_include_pad=False),
    plain("AdaptiveAvgPool1d", SIGNAL, 4), plain("AdaptiveAvgPool2d", IMAGE, 1),
    plain("AdaptiveAvgPool2d", IMAGE, (3, 2)), plain("AdaptiveMaxPool1d", SIGNAL, 1),
    plain("AdaptiveMaxPool2d", IMAGE, (2, 4)),
    plain("Upsample", IMAGE, scale_factor=2), plain("Upsample", IMAGE, (5, 9), mode="bilinear"),
    plain("BatchNorm1d", ROWS, 8), plain("BatchNorm1d", SIGNAL, 4, momentum=None, affine=False),
    plain("BatchNorm2d", IMAGE, 4, 1e-3, 0.3), plain("BatchNorm2d", IMAGE, 4, track_running_stats=False),
    plain("LayerNorm", SEQUENCE, 8), plain("LayerNorm", SEQUENCE, (5, 8), bias=False), plain("GroupNorm", IMAGE, 2, 4),
    plain("RMSNorm", SEQUENCE, 8), plain("RMSNorm", ROWS, 8, 1e-3, elementwise_affine=False),
    plain("LSTM", SEQUENCE, 8, 4, batch_first=True), plain("LSTM", SEQUENCE, 8, 4, 2, bidirectional=True),
    plain("GRU", SEQUENCE, 8, 4, 2, batch_first=True, bidirectional=True), plain("GRU", ROWS, 8, 4, bias=False),
    Layer("distances", lambda nn: nn.ModuleList([nn.CosineSimilarity(), nn.PairwiseDistance(1)]), [ROWS, ROWS],
          lambda layers, x, y: [layer(x, y) for layer in layers]),
    Layer("LSTM with a state", lambda nn: nn.LSTM(8, 4, batch_first=True), [SEQUENCE, (3, 1, 4), (3, 1, 4)],
          lambda layer, x, h, c: layer(x, (h.transpose(0, 1), c.transpose(0, 1)))),
    Layer("self-attention", lambda nn: nn.MultiheadAttention(8, 2), [SEQUENCE], lambda layer, x: layer(x, x, x)),
    Layer("unbatched attention", lambda nn: nn.MultiheadAttention(8, 4, bias=False), [ROWS, ROWS],
          lambda layer, x, y: layer(x, y, y, average_attn_weights=False)),
    Layer("cross-attention", lambda nn: nn.MultiheadAttention(8, 2, kdim=3, vdim=4, batch_first=True),
          [SEQUENCE, (3, 6, 3), (3, 6, 4), Mask((3, 6)), Mask((3, 2, 5, 6))],
          lambda layer, q, k, v, padding, mask: layer(q, k, v, padding, False, mask.flatten(0, 1))),
    Layer("TransformerEncoderLayer", encoder, [SEQUENCE]),
    Layer("TransformerEncoder",
          lambda nn: nn.TransformerEncoder(encoder(nn, norm_first=True, activation="gelu"), 2, nn.LayerNorm(8)),
          [SEQUENCE, Mask((3, 5))], lambda layer, x, padding: layer(x, src_key_padding_mask=padding)),
    Layer("TransformerDecoderLayer", lambda nn: nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True),
          [SEQUENCE, (3, 4, 8)]),
    Layer("in-place activations", lambda nn: nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(True), nn.BatchNorm1d(8, affine=False), nn.LeakyReLU(0.1, True), nn.Linear(8, 8),
        nn.SiLU(True), nn.LayerNorm(8), nn.ELU(inplace=True)), [ROWS]),
]
# fmt: on


def called(label, call, *shapes):
    """A function of `F` and the inputs."""
    return Layer(label, lambda nn: nn.ModuleList(), shapes, lambda holder, *x: call(_nn_of(holder).functional, *x))


def _nn_of(module):
    return importlib.import_module(type(module).__module__.partition(".")[0] + ".nn")


def given(name, shapes, call, *args, **options):
    return plain(name, None, *args, **options)._replace(shapes=shapes, call=call or Layer._field_defaults["call"])


def signs(loss, *inputs):
    return loss(*inputs[:-1], inputs[-1].detach().sign())


def unpooled(rank, *args):
    def make(nn):
        pool = getattr(nn, f"MaxPool{rank}d")(*args, return_indices=True)
        return nn.ModuleList([pool, getattr(nn, f"MaxUnpool{rank}d")(*args)])

    shape = (SIGNAL, IMAGE, VOLUME)[rank - 1]
    return Layer(f"MaxUnpool{rank}d", make, [shape], lambda pair, x: pair[1](*pair[0](x), output_size=x.shape))


def packed(layer, x):
    rnn = _nn_of(layer).utils.rnn
    output, last = layer(rnn.pack_padded_sequence(x, [2, 5, 3], batch_first=True, enforce_sorted=False))
    return output, last, rnn.pad_packed_sequence(output, padding_value=2.0, total_length=6)


def transformed(model, source, target, padding):
    mask = model.generate_square_subsequent_mask(target.shape[1], dtype=target.dtype)
    return model(source, target, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding)


def normed(path, name, *args, **options):
    def make(nn):
        return operator.attrgetter(path)(nn.utils)(getattr(nn, name)(*args), **options)

    return Layer(f"{path} {name} {options}", make, [IMAGE])


def bag(**options):
    offsets = [0, 2, 2, 7]
    return given("EmbeddingBag", [Index((9,), 5)], lambda layer, x: layer(x, x.new_tensor(offsets)), 5, 4, **options)


VOLUME, LOGITS, LABELS = (2, 4, 5, 4, 6), (7, 3, 5), Index((3, 3), 5, 1)
MORE_ACTIVATIONS = "SELU CELU PReLU Hardshrink Softshrink Tanhshrink Softsign Mish GLU Softmax Softmin Softmax2d"
PADS = "ZeroPad ReflectionPad ReplicationPad CircularPad"
BY_RANK = {"1d": SIGNAL, "2d": IMAGE, "3d": VOLUME}

# These are compared eagerly, and under `jit` in a slow test.
# fmt: off
RARE_LAYERS = [
    *(plain(name, SEQUENCE) for name in MORE_ACTIVATIONS.split()),
    *(given(name, [ROWS], lambda layer, x: layer((x * 4).round() + x - x.detach()))
      for name in ("Hardswish", "Hardsigmoid")),
    plain("CELU", ROWS, 0.3), plain("PReLU", IMAGE, 4), plain("Threshold", ROWS, 0.2, 5.0),
    plain("RReLU", ROWS, 0.2, 0.2), plain("LogSoftmax", ROWS),
    *(plain(name + rank, shape, 2) for name in PADS.split() for rank, shape in BY_RANK.items()),
    *(plain("ConstantPad" + rank, shape, (1, 2), 0.5) for rank, shape in BY_RANK.items()),
    *(plain("LPPool" + rank, shape, 2, 3, 2, True) for rank, shape in BY_RANK.items()),
    *(plain("InstanceNorm" + rank, shape, 4, 1e-3, 0.3, True, True) for rank, shape in BY_RANK.items()),
    *(plain("AdaptiveMaxPool" + rank, shape, 3, True) for rank, shape in BY_RANK.items()),
    plain("InstanceNorm2d", SIGNAL, 3), plain("BatchNorm3d", VOLUME, 4), plain("LocalResponseNorm", IMAGE, 2, 0.5),
    plain("Conv3d", VOLUME, 4, 6, (3, 2, 1), (2, 1, 1), 1, groups=2),
    plain("ConvTranspose3d", VOLUME, 4, 2, 3, 2, 1, 1),
    given("ConvTranspose2d", [IMAGE], lambda layer, x: layer(x, output_size=(16, 13)), 4, 2, 3, 2),
    plain("MaxPool3d", VOLUME, 2), plain("MaxPool2d", SIGNAL, 3, 2, 1, 1, True, True),
    plain("AvgPool3d", VOLUME, 3, 2, 1),
    plain("AvgPool2d", IMAGE, 3, 2, 1, True, divisor_override=5), plain("AdaptiveAvgPool3d", VOLUME, (2, None, 4)),
    unpooled(1, 2), unpooled(2, 3, 2, 1), unpooled(3, 2),
    plain("UpsamplingNearest2d", IMAGE, scale_factor=2), plain("UpsamplingBilinear2d", IMAGE, (5, 9)),
    plain("PixelShuffle", IMAGE, 2), plain("PixelUnshuffle", VOLUME, 2), plain("ChannelShuffle", IMAGE, 2),
    plain("Unfold", IMAGE, (2, 3), 2, 1, (1, 2)), plain("Fold", (3, 12, 15), (4, 5), (2, 3), 1, (0, 1)),
    given("Bilinear", [SEQUENCE, (3, 5, 2)], None, 8, 2, 4), called("pdist", lambda F, x: F.pdist(x, 3), ROWS),
    given("RNNCell", [ROWS, (3, 4)], None, 8, 4, nonlinearity="relu"), plain("RNNCell", (8,), 8, 4, False),
    given("LSTMCell", [ROWS, (3, 4), (3, 4)], lambda cell, x, *state: cell(x, state), 8, 4),
    plain("LSTMCell", (8,), 8, 4),
    given("GRUCell", [ROWS, (3, 4)], None, 8, 4), given("RNN", [SEQUENCE], packed, 8, 4, 2, "relu"),
    given("LSTM", [SEQUENCE], packed, 8, 4, 2, bidirectional=True), given("GRU", [SEQUENCE], packed, 8, 4),
    plain("Embedding", Index((3, 9), 5), 6, 4, 1, 1.5, 1.0),
    plain("Embedding", Index((9,), 5), 5, 4, scale_grad_by_freq=True),
    bag(), bag(mode="max", padding_idx=1), bag(padding_idx=2),
    plain("EmbeddingBag", Index((3, 4), 5), 5, 4, mode="max"),
    given("EmbeddingBag", [Index((0,), 5)], lambda layer, x: layer(x, x.new_zeros(2)), 5, 3, mode="max"),
    given("EmbeddingBag", [Index((6,), 5), (6,)], lambda layer, x, weights: layer(x, x.new_tensor([0, 2, 6]), weights),
          5, 4, mode="sum", include_last_offset=True),
    given("MultiheadAttention", [SEQUENCE, Mask((5, 3))], lambda layer, x, padding: layer(x, x, x, padding),
          8, 2, 0.0, True, True, True),
    called("multi_head_attention_forward", lambda F, x, inner, outer: F.multi_head_attention_forward(
        x[:1], x, x, 8, 2, inner, None, None, None, False, 0.0, outer, None), SEQUENCE, (24, 8), (8, 8)),
    *(given("Transformer", [SEQUENCE, (3, 4, 8), Mask((3, 5))], transformed, 8, 2, 1, 2, 16, 0.0, batch_first=True,
            norm_first=first) for first in (False, True)),
    normed("weight_norm", "Conv2d", 4, 3, 2), normed("weight_norm", "Linear", 6, 3, dim=None),
    normed("spectral_norm", "Conv2d", 4, 3, 2),
    normed("spectral_norm", "ConvTranspose2d", 4, 3, 2, n_power_iterations=2),
    normed("parametrizations.weight_norm", "Conv2d", 4, 3, 2, dim=1),
    normed("parametrizations.spectral_norm", "Conv2d", 4, 3, 2),
    Layer("DataParallel", lambda nn: nn.DataParallel(nn.Linear(8, 2)), [ROWS]),
    given("MSELoss", [ROWS, ROWS], None, size_average=False),
    called("reduce=False", lambda F, x, y: F.nll_loss(x, y, reduce=False), ROWS, Index((3,), 8)),
    called("weighted errors", lambda F, x, y, w: [loss(x, y, weight=w.exp()) for loss in (
        F.mse_loss, F.l1_loss, F.huber_loss)], ROWS, ROWS, ROWS),
    given("AdaptiveLogSoftmaxWithLoss", [(12, 8), Index((12,), 9)],
          lambda layer, x, y: [*layer(x, y), layer.log_prob(x), layer.predict(x)], 8, 9, [2, 5], 2.0, True),
    given("MarginRankingLoss", [ROWS] * 3, signs, 0.3), given("HingeEmbeddingLoss", [ROWS] * 2, signs, 0.3),
    given("CosineEmbeddingLoss", [(9, 4), (9, 4), (9,)], signs, -0.1), given("SoftMarginLoss", [ROWS] * 2, signs),
    given("MultiLabelSoftMarginLoss", [ROWS] * 2, None, reduction="none"),
    given("MultiMarginLoss", [ROWS, Index((3,), 8)], None, 2, 0.7),
    called("multi_margin_loss", lambda F, x, y, w: F.multi_margin_loss(x, y, weight=w.detach()),
          ROWS, Index((3,), 8), (8,)),
    given("MultiLabelMarginLoss", [(6, 4), Index((6, 4), 4, -1)], None, reduction="none"),
    given("PoissonNLLLoss", [ROWS] * 2, lambda loss, x, y: loss(x.exp(), y.exp()), False, True),
    given("PoissonNLLLoss", [ROWS] * 2, None),
    given("GaussianNLLLoss", [ROWS, ROWS, (3,)], lambda loss, x, y, v: loss(x, y, v.abs()), full=True, eps=0.5),
    given("TripletMarginLoss", [(9, 4)] * 3, None, 0.8, 3, swap=True),
    given("TripletMarginWithDistanceLoss", [ROWS] * 3, None,
          distance_function=lambda a, b: (a - b).abs().sum(1))._replace(
        name="TripletMarginWithDistanceLoss"),
    given("CTCLoss", [LOGITS, LABELS], lambda loss, x, y: loss(x.log_softmax(2), y, (7, 5, 6), (3, 0, 2))),
    given("CTCLoss", [LOGITS, Index((7,), 2)], lambda loss, x, y: loss(x, y, [7, 2, 6], [3, 3, 1]), 4, "none", True),
]
# fmt: on
