"""Random stored tensors of any type, and the eager decoder on the same weights."""

import numpy as np

import hybrid as hy
from hybrid.ir.ops.gguf_types import FLOATS, RUNNABLE
from hybrid.text.decoder import Decoder
from hybrid.text.files.stored import StoredTensor, decoded


def random_tensor(kind, shape, rng):
    """Any bytes are a valid block, once its factors are sane. Those are set to give rows whose length is about 1."""
    count, size = int(np.prod(shape[:-1])), shape[-1] ** -0.5
    if len(shape) == 1:
        kind, rows = "F32", rng.uniform(0.5, 1.5, (1, *shape)).astype(np.float32).view(np.uint8)
    elif kind in FLOATS:
        rows = (rng.standard_normal((count, shape[-1])) * size).astype(FLOATS[kind].numpy).view(np.uint8)
    else:
        encoding = RUNNABLE[kind]
        blocks = rng.integers(0, 256, (count * shape[-1] // encoding.elements, encoding.size), np.uint8)
        factors = blocks[:, encoding.factors].view(np.float16)
        factors[...] = rng.uniform(0.5, 1, factors.shape) * rng.choice([-1, 1], factors.shape)
        factors *= size / decoded(blocks, kind).std()
        rows = blocks.reshape(count, -1)
    return StoredTensor(kind, tuple(shape), lambda start, stop: rows[start:stop])


def weights_and_reference(config, kind):
    """The reference gives the logits of all positions."""
    rng, decoder = np.random.default_rng(0), Decoder(config)
    weights = {
        name: random_tensor("F32" if "router" in name else kind, each.shape, rng)
        for name, each in decoder.state_dict().items()
    }
    decoder.load_state_dict({name: hy.tensor(each.floats()) for name, each in weights.items()})
    return weights, lambda ids: decoder(hy.tensor(ids)).detach().numpy()
