"""Trains a classifier on handwritten digits, compiles it, and compares the two.

The digits are the UCI set by E. Alpaydin and C. Kaynak, as bundled with scikit-learn.
"""

import timeit

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import hybrid as hy
from hybrid import nn
from hybrid.utils.data import DataLoader, TensorDataset

hy.manual_seed(0)
digits = load_digits()
order = hy.randperm(len(digits.target))
images, labels = hy.tensor(digits.data / 16, dtype=hy.float32)[order], hy.tensor(digits.target)[order]
held_out = 360
batches = DataLoader(TensorDataset(images[held_out:], labels[held_out:]), batch_size=64, shuffle=True)

model = nn.Sequential(
    nn.Linear(64, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.1),
    nn.Linear(128, 64), nn.LayerNorm(64), nn.ReLU(),
    nn.Linear(64, 10),
)  # fmt: skip
optimizer = hy.optim.AdamW(model.parameters(), lr=3e-3)
for _ in track(range(20), description="Training"):
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

model.eval()
test_images, test_labels = images[:held_out].numpy(), labels[:held_out].numpy()
program = hy.compile(model, test_images, dynamic=[{0: "batch"}])

with hy.no_grad():
    compiled, eager = program(test_images), model(hy.tensor(test_images)).numpy()
    np.testing.assert_allclose(compiled, eager, atol=1e-4)
    one_array, one_tensor = test_images[:1], images[:1]
    eager_seconds = min(timeit.repeat(lambda: model(one_tensor), number=100)) / 100
    compiled_seconds = min(timeit.repeat(lambda: program(one_array), number=100)) / 100

print(f"Accuracy on {held_out} held-out images: {(compiled.argmax(1) == test_labels).mean():.1%}")
print(f"Compiled and eager results agree to {np.abs(compiled - eager).max():.1e}")
print(f"{len(program.kernels)} kernels for {program.isa}:", *program.kernels, sep="\n  ")
print(f"Latency of one image: eager {eager_seconds * 1e6:.1f} us, compiled {compiled_seconds * 1e6:.1f} us")
