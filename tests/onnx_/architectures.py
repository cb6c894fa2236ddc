"""Small models of well-known designs, most with seeded random weights, exported as their users would."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import nn


class Design(NamedTuple):
    """`inputs` gives the arrays for the sizes in `axes`, which has the dynamic axes of each input."""

    make: object
    inputs: object
    axes: list
    sizes: tuple = ({"batch": 2, "length": 12}, {"batch": 1, "length": 7}, {"batch": 3, "length": 33})


class Outputs(nn.Module):
    def __init__(self, model, call=lambda model, *inputs: model(*inputs)[0]):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def sentences(batch, length):
    """Tokens, and a mask that pads the last row."""
    mask = np.ones((batch, length), np.int64)
    mask[-1, length - 3 :] = 0
    return [np.random.default_rng(0).integers(3, 100, (batch, length)), mask]


def text_model(model_class, config, **options):
    def call(model, tokens, mask):
        return model(input_ids=tokens, attention_mask=mask, **options)[0]

    return Design(lambda: Outputs(model_class(config), call), sentences, [TEXT, TEXT])


def image_model(model_class, config, side=32):
    sizes = ({"batch": 2}, {"batch": 1}, {"batch": 3})
    return Design(
        lambda: Outputs(model_class(config)), lambda batch: [floats(batch, 3, side, side)], [{0: "batch"}], sizes
    )


def cached_step(model, tokens, mask, key, value):
    cache = transformers.DynamicCache([(key, value)], config=model.config)
    result = model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
    return result.logits, result.past_key_values.layers[0].keys


def cached_inputs(batch, length, past, total):
    return [sentences(batch, length)[0], np.ones((batch, total), np.int64), *floats(2, batch, 2, past, 8)]


class Segmenter(nn.Module):
    """The parts of U-Nets and detectors, for images of any size."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.deeper = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(8, 8, 3, 1, 2, 2), nn.InstanceNorm2d(8))
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Hardswish())
        self.head = nn.Sequential(nn.Conv2d(16, 8, 1), nn.PReLU(8), nn.PixelShuffle(2), nn.Upsample(scale_factor=2))

    def forward(self, x):
        skip = self.down(x)
        up = nn.functional.interpolate(self.up(self.deeper(skip)), skip.shape[2:], mode="bilinear")
        return self.head(torch.cat([skip, up], 1)).log_softmax(1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(5, 6, 3, padding=1)
        self.lstm, self.gru = nn.LSTM(6, 7, 2, batch_first=True, bidirectional=True), nn.GRU(14, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(self.conv(x.transpose(1, 2)).transpose(1, 2))[0])[0]


TEXT = {0: "batch", 1: "length"}
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SMALL, "vocab_size": 100, "num_key_value_heads": 2}
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
WHISPER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
WAV2VEC2 = {"conv_dim": (16,) * 3, "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 2), "num_conv_pos_embeddings": 16}

DESIGNS = {
    "llama": text_model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA), use_cache=False),
    "llama with a cache": Design(
        lambda: Outputs(
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 1})), cached_step
        ),
        cached_inputs,
        [TEXT, {0: "batch", 1: "total"}, {0: "batch", 2: "past"}, {0: "batch", 2: "past"}],
        tuple({"batch": b, "length": n, "past": p, "total": n + p} for b, n, p in ((2, 3, 5), (1, 1, 17), (1, 6, 0))),
    ),
    "t5 encoder": text_model(transformers.T5EncoderModel, transformers.T5Config(**T5)),
    "roberta": text_model(transformers.RobertaModel, transformers.RobertaConfig(**SMALL, vocab_size=100)),
    "convnext": image_model(
        transformers.ConvNextForImageClassification,
        transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 24], depths=[1, 2], layer_scale_init_value=1.0),
    ),
    "swin": image_model(
        transformers.SwinModel,
        transformers.SwinConfig(image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4),
    ),
    "whisper encoder": Design(
        lambda: Outputs(
            transformers.WhisperModel(transformers.WhisperConfig(**WHISPER, max_source_positions=50)).encoder
        ),
        lambda batch: [floats(batch, 80, 100)],
        [{0: "batch"}],
        ({"batch": 2}, {"batch": 1}),
    ),
    "whisper-tiny encoder, pretrained": Design(
        lambda: Outputs(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder),
        lambda batch: [floats(batch, 80, 3000)],
        [{0: "batch"}],
        ({"batch": 1},),
    ),
    "wav2vec2": Design(
        lambda: Outputs(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SMALL, **WAV2VEC2))),
        lambda batch, length: [floats(batch, length), np.tile(np.arange(length) < length - 200, (batch, 1)) * 1],
        [TEXT, TEXT],
        ({"batch": 2, "length": 800}, {"batch": 1, "length": 1237}),
    ),
    "segmenter": Design(
        Segmenter,
        lambda batch, height, width: [floats(batch, 3, height, width)],
        [{0: "batch", 2: "height", 3: "width"}],
        ({"batch": 2, "height": 20, "width": 28}, {"batch": 1, "height": 37, "width": 18}),
    ),
    "tagger": Design(Tagger, lambda batch, length: [floats(batch, length, 5)], [TEXT]),
}


def export(design, path, dynamo, opset):
    torch.manual_seed(0)
    model, examples = design.make().eval(), tuple(map(torch.from_numpy, design.inputs(**design.sizes[0])))
    names = [f"input{number}" for number in range(len(examples))]
    shapes = (tuple(design.axes),) if isinstance(model, Outputs) else tuple(design.axes)
    dynamic = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": dict(zip(names, design.axes, strict=True))}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, examples, path, input_names=names, dynamo=dynamo, opset_version=opset, verbose=False, **dynamic
        )
