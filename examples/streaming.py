"""Trains a denoiser on whole clips, then runs it on a signal that arrives in chunks of any length.

The streaming module keeps its past in two buffers. Compiled, they become the program's state.
"""

import math
import tempfile
from pathlib import Path

import numpy as np

import hybrid as hy
from hybrid import nn

TAPS, WIDTH = 8, 24


class Denoiser(nn.Module):
    """A causal convolution and a GRU. It takes what came before a chunk, and returns what the next one needs."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, WIDTH, TAPS)
        self.memory = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, samples, past=None, hidden=None):
        past = samples.new_zeros(samples.shape[0], TAPS - 1) if past is None else past
        joined = hy.cat([past, samples], 1)
        features, hidden = self.memory(self.filter(joined[:, None]).tanh().transpose(1, 2), hidden)
        return self.head(features)[..., 0], joined[:, 1 - TAPS :], hidden


class Streaming(nn.Module):
    def __init__(self, denoiser):
        super().__init__()
        self.denoiser = denoiser
        self.register_buffer("past", hy.zeros(1, TAPS - 1))
        self.register_buffer("hidden", hy.zeros(1, 1, WIDTH))

    def forward(self, chunk):
        cleaned, self.past, self.hidden = self.denoiser(chunk, self.past, self.hidden)
        return cleaned


def tones(count, length):
    """Sine waves of random pitch and phase, with noise and without."""
    clean = ((0.1 + 0.2 * hy.rand(count, 1)) * hy.arange(length) + 2 * math.pi * hy.rand(count, 1)).sin()
    return clean + 0.5 * hy.randn(count, length), clean


hy.manual_seed(0)
denoiser = Denoiser()
optimizer = hy.optim.Adam(denoiser.parameters(), lr=0.01)
for _ in range(120):
    noisy, clean = tones(32, 48)
    optimizer.zero_grad()
    nn.functional.mse_loss(denoiser(noisy)[0], clean).backward()
    optimizer.step()

noisy, clean = (each.numpy() for each in tones(1, 2000))
chunks = np.split(noisy, [1, 161, 200, 1000, 1777], axis=1)
program = hy.compile(Streaming(denoiser), chunks[1], dynamic=[{1: "time"}])
print(program.state)

streamed = np.concatenate([program(chunk) for chunk in chunks], axis=1)
with hy.no_grad():
    whole = denoiser(hy.tensor(noisy))[0].numpy()
print(f"Chunk by chunk and all at once agree to {np.abs(streamed - whole).max():.1e}")
print(f"The noise's power falls from {np.mean((noisy - clean) ** 2):.3f} to {np.mean((streamed - clean) ** 2):.3f}")

# A second stream shares the code and weights, and has a state of its own. A saved one goes on where it stopped.
other = program.spawn()
head = other(noisy[:, :1000])
with tempfile.TemporaryDirectory() as folder:
    other.save(Path(folder, "paused.hyb"))
    tail = hy.Program.load(Path(folder, "paused.hyb"))(noisy[:, 1000:])
print(f"Paused, saved and resumed, it agrees to {np.abs(np.concatenate([head, tail], axis=1) - whole).max():.1e}")

program.reset()
print(f"After a reset, it agrees to {np.abs(program(noisy) - whole).max():.1e}")
