"""Made-up data in the places and formats in which the scripts of `scripts.py` look for theirs."""

import pickle
import shutil
import string
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def _folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    return path


def _mnist(folder: Path, random: np.random.Generator) -> None:
    raw = _folder(folder / "MNIST/raw")
    for part, count in (("train", 192), ("t10k", 128)):
        pixels, labels = random.integers(256, size=(count, 28, 28), dtype="u1"), np.arange(count, dtype="u1") % 10
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, *pixels.shape) + pixels.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


def _examples(root: Path, random: np.random.Generator) -> None:
    _mnist(root / "data", random)
    shutil.copytree(root / "data", root / "mnist_forward_forward/data")
    photos = [f"photos/{part}/{label}" for part in ("train", "val") for label in (0, 1)]
    for folder in (*photos, *(f"super_resolution/dataset/BSDS300/images/{part}" for part in ("train", "test"))):
        for number in range(3):
            picture = Image.fromarray(random.integers(256, size=(40, 40, 3), dtype="u1"))
            picture.save(_folder(root / folder) / f"{number}.jpg")
    for part in ("train", "valid", "test"):
        (_folder(root / "words") / f"{part}.txt").write_text(" ".join(random.choice(list(string.ascii_letters), 600)))
    waves = root / "time_sequence_prediction/generate_sine_wave.py"  # it makes that example's data
    waves.write_text(waves.read_text().replace("L = 1000", "L = 20").replace("N = 100", "N = 8"))
    cora, papers = _folder(root / "gat/cora"), 1700
    rows = np.c_[np.arange(papers), np.ones(papers), random.integers(2, size=(papers, 11)), np.arange(papers) % 7]
    np.savetxt(cora / "cora.content", rows, "%d")
    np.savetxt(cora / "cora.cites", random.integers(papers, size=(3000, 2)), "%d")
    with tarfile.open(root / "gcn/cora.tgz", "w:gz") as archive:
        archive.add(cora, "cora")


def _letters(root: Path, random: np.random.Generator) -> None:
    folder, letters = _folder(root / "data/letters"), dict(enumerate(string.ascii_lowercase))
    for part in ("train", "val"):
        random.integers(len(letters), size=1000, dtype="u2").tofile(folder / f"{part}.bin")
    meta = {"vocab_size": len(letters), "itos": letters, "stoi": {letter: code for code, letter in letters.items()}}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


def _cifar(root: Path, random: np.random.Generator) -> None:
    folder = _folder(root / "data/cifar-10-batches-py")
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {"data": random.integers(256, size=(2, 3072), dtype="u1"), "labels": [1, 2]}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list(string.digits)}))


def make(repository: str, root: Path) -> None:
    random = np.random.default_rng(0)
    if repository == "minGPT":
        (root / "input.txt").write_text("".join(random.choice(list(string.printable), 3000)))
    elif repository in ("gan", "tutorial"):
        _mnist(root / ("data/mnist" if repository == "gan" else "tutorials/data"), random)
    elif repository not in ("cleanrl", "nlp"):
        {"examples": _examples, "nanoGPT": _letters, "cifar": _cifar}[repository](root, random)
