"""A convolutional network on Fashion-MNIST (Zalando Research, MIT licence), trained with compiled steps.

    python examples/fashion_mnist.py [FOLDER]

FOLDER holds the data set's four .gz files. Debian's package dataset-fashion-mnist puts them in the default one.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from rich.progress import track

import hybrid as hy
from hybrid import nn
from hybrid.utils.data import DataLoader, TensorDataset

FOLDER = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
EPOCHS = 2


def read(part):
    paths = [FOLDER / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if not all(path.is_file() for path in paths):
        sys.exit(f"{paths[0]} or its labels are missing: install dataset-fashion-mnist, or name the data's folder")
    images, labels = (np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8) for path in paths)
    return hy.tensor(images[16:]).view(-1, 1, 28, 28) / 255, hy.tensor(labels[8:]).long()


hy.manual_seed(0)
loader = DataLoader(TensorDataset(*read("train")), batch_size=64, shuffle=True, drop_last=True)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10),
)  # fmt: skip
optimizer = hy.optim.AdamW(model.parameters(), lr=2e-3)
schedule = hy.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))


@hy.jit
def step(images, labels):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


for epoch in range(EPOCHS):
    for batch in track(loader, f"epoch {epoch + 1}"):
        step(*batch)
        schedule.step()

images, labels = read("t10k")
program = hy.compile(model, images[:1], dynamic=[{0: "batch"}])
guesses = hy.cat([program(batch).argmax(1) for batch in images.split(500)])
accuracy = (guesses == labels).float().mean().item()
print(f"accuracy on {len(labels)} held-out images: {accuracy:.1%}")
assert accuracy >= 0.9
