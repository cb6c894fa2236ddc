"""Every layer, as `make(nn)` for either library, with the shapes of its inputs. The first axis is the batch."""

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
    Layer("in-place activations", lambda nn: nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(True), nn.BatchNorm1d(8, affine=False), nn.LeakyReLU(0.1, True), nn.Linear(8, 8),
        nn.SiLU(True), nn.LayerNorm(8), nn.ELU(inplace=True)), [ROWS]),
]
# fmt: on
