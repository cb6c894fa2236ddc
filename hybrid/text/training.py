"""A model's files as a module that trains."""

from __future__ import annotations

import hybrid as hy
from hybrid import nn
from hybrid.runtime.base.files import PathLike
from hybrid.text.decoder import Decoder, Experts, Parts
from hybrid.text.files.sources import locate, open_model


def load_decoder(source: PathLike, *, context: int | None = None) -> Decoder:
    """The model in a GGUF file, a folder or a repository, as an ordinary module with float32 parameters."""
    opened = open_model(locate(source), context=context)
    decoder = Decoder(opened.config, _Empty())
    for name, parameter in decoder.named_parameters():
        parameter.data = hy.from_numpy(opened.weights[name].floats()).to(parameter.device)
    return decoder


class _Empty(Parts):
    """Modules without rows. Random ones would take longer to draw than the real ones take to read."""

    def linear(self, name: str, inputs: int, outputs: int, bias: bool) -> nn.Module:
        layer = nn.Linear(inputs, 0, bias)
        layer.out_features = outputs
        return layer

    def experts(self, name: str, count: int, inputs: int, outputs: int) -> nn.Module:
        return Experts(0, inputs, outputs)

    def embedding(self, name: str, count: int, width: int) -> nn.Module:
        table = nn.Embedding(0, width)
        table.num_embeddings = count
        return table
