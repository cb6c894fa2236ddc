"""`hybrid.load` on the files of `torch.save`."""

import argparse
import collections
import io
import os
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid.ir.base.dtypes import DTYPES

both_containers = pytest.mark.parametrize("zipped", [True, False])


def saved(value, zipped=True, **options):
    torch.save(value, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


def loaded(content, **options):
    return hy.load(io.BytesIO(content), **options)


def repacked(content, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return stream.getvalue()


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (f"torch.{ours.dtype}", ours.shape, ours.tolist()) == (str(theirs.dtype), theirs.shape, theirs.tolist())
        assert ours.requires_grad == theirs.requires_grad
        assert isinstance(ours, hy.nn.Parameter) == isinstance(theirs, torch.nn.Parameter)
    elif isinstance(theirs, dict):
        assert type(ours) is type(theirs)
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert type(ours) is type(theirs) and np.array_equal(ours, theirs)


def network(lib):
    return lib.nn.Sequential(lib.nn.Conv1d(2, 3, 2), lib.nn.BatchNorm1d(3))


@both_containers
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_training_checkpoint_comes_back_whole(zipped, protocol):
    model = network(torch)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 2, 4)).square().sum().backward()
    optimizer.step()
    marked, base = torch.ones(2), torch.arange(24.0).view(2, 3, 4)
    marked.note = "an attribute"
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "types": [torch.arange(3).to(getattr(torch, name)) for name in DTYPES],
        "views": [base.permute(2, 0, 1), base[1, ::2, 1:], base[1, 2, 3], base[:0], base[0, 0].expand(5, 4)],
        "leaves": [model[0].weight, torch.nn.Parameter(base, False), torch.ones(1, requires_grad=True), marked],
        "numpy": [np.float32(1.5), np.bool_(1), np.arange(6).reshape(2, 3).T, np.ones(2, ">f8"), np.array(["ab"])],
        "args": argparse.Namespace(rate=0.1, folder=Path("runs")),
        (1, "a"): [None, True, 1 << 70, b"\xff", b"", {1, 2}, frozenset("a"), collections.Counter("aab"), range(3)],
    }
    ours = loaded(saved(checkpoint, zipped, pickle_protocol=protocol))
    assert_same(ours, checkpoint)
    assert ours["model"]._metadata == checkpoint["model"]._metadata
    network(hy).load_state_dict(ours["model"])
    others = [torch.Size([2]), torch.half, torch.device("cuda:1"), torch.__version__]
    assert loaded(saved(others, zipped)) == [(2,), hy.float16, "cuda:1", str(torch.__version__)]


@both_containers
@pytest.mark.parametrize("mmap", [False, True])
def test_views_of_one_storage_still_share_it(tmp_path, zipped, mmap):
    base = torch.zeros(2, 3)
    (path := tmp_path / "model.pth").write_bytes(content := saved([base, base.T[1]], zipped))
    whole, column = hy.load(path, mmap=mmap)
    column += 1
    assert whole.tolist() == [[0, 1, 0]] * 2 and path.read_bytes() == content


@both_containers
def test_a_file_from_a_gpu_loads_on_the_cpu(zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    content, seen = saved({"w": torch.ones(2)}, zipped), []
    for where in (None, "cpu", hy.device("cpu"), {"cuda:1": "cpu"}, lambda tensor, name: seen.append(name)):
        assert loaded(content, map_location=where)["w"].tolist() == [1, 1]
    assert seen == ["cuda:1"]


def test_pytorch_is_not_imported(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "model.bin")
    script = "import sys, hybrid; assert hybrid.load(sys.argv[1])['w'].sum() == 2 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.bin"], cwd=Path(__file__).parents[1], check=True)


class Calling:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@both_containers
def test_code_in_a_file_never_runs(tmp_path, zipped):
    content = saved({"w": torch.ones(1), "extra": Calling(os.mkdir, str(tmp_path / "ran"))}, zipped)
    with pytest.raises(hy.FormatError, match=r"mkdir.*weights_only=False"):
        loaded(content)
    ours = loaded(content, weights_only=False)
    assert ours["w"].item() == 1 and ours["extra"].kind.endswith("mkdir") and not list(tmp_path.iterdir())


@both_containers
def test_a_whole_module_gives_its_weights(zipped):
    model = network(torch)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    with pytest.raises(hy.FormatError, match="Sequential"):
        loaded(saved(model, zipped))
    assert_same(loaded(saved(model, zipped), weights_only=False).state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (0, (5,), (1,), "reaches past"),
        (4, (), (), "reaches past"),
        (1, (2, 2), (2, 1), "reaches past"),
        (-1, (1,), (1,), "no valid"),
        (3, (2,), (-1,), "no valid"),
        (0, (2,), (1 << 63,), "no valid"),
        (0, (2, 2), (1,), "no valid"),
        (0, (1,) * 99, (1,) * 99, "no valid"),
        (0, (1 << 30, 1 << 30), (0, 0), "repeats"),
    ],
)
def test_a_tensor_must_lie_in_its_storage(offset, shape, strides, cause):
    tensor = Calling(torch._utils._rebuild_tensor_v2, torch.ones(4).storage(), offset, shape, strides, False, {})
    with pytest.raises(hy.FormatError, match=cause):
        loaded(saved(tensor))


def test_other_files_and_tensors_are_refused_with_the_cause():
    content, wide = saved(torch.ones(4)), ()
    for _ in range(9):
        wide = (wide, wide)

    def with_pickle(text):
        return repacked(content, lambda name, data: text if name == "data.pkl" else data)

    np.savez(arrays := io.BytesIO(), a=np.ones(1))
    for unfit, cause in (
        (saved(torch.eye(2).to_sparse()), "only dense"),
        (saved(torch.ones(1, dtype=torch.complex64)), "ComplexFloatStorage"),
        (saved(torch.ones(1, dtype=torch.float8_e5m2)), "one of the types"),
        (saved(torch.ones(1)._neg_view()), "negated"),
        (saved(np.array([None])), "numbers and text"),
        (saved({wide: 1}), "key is too large"),
        (arrays.getvalue(), "not one from torch.save"),
        (pickle.dumps([1]), "not one from torch.save"),
        (repacked(content, lambda name, data: data[:8] if name == "data/0" else data), "lacks its 16 bytes"),
        (repacked(content, lambda name, data: b"big" if name == "byteorder" else data), "little-endian"),
        (repacked(saved(torch.zeros(1 << 20)), lambda _, data: data, zipfile.ZIP_DEFLATED), "compressed over"),
        (with_pickle(b"\x80\x02)" + b"\x85" * 1000 + b"."), "nests more"),
        (with_pickle(b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")), "cannot be read"),
        (content.replace(b"\0\0\x80\x3f" * 4, bytes(16)), "checksum"),
    ):
        with pytest.raises(hy.FormatError, match=cause):
            loaded(unfit)
    assert loaded(repacked(content, lambda _, data: data, zipfile.ZIP_DEFLATED)).tolist() == [1] * 4


@both_containers
@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_cut_or_damaged_file_raises_only_format_errors(zipped, count):
    content = saved({"w": torch.nn.Parameter(torch.ones(2, 2)), "n": np.ones(1), "s": {1}}, zipped)
    rng, refused = random.Random(0), 0

    def damaged(data):
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    for turn in range(count):
        with pytest.raises(hy.FormatError):
            loaded(content[: rng.randrange(len(content))])
        inside = zipped and turn % 2  # behind a valid checksum
        try:
            loaded(
                repacked(content, lambda _, data: damaged(data)[: len(data)] if len(data) > 99 else data)
                if inside
                else damaged(content)
            )
        except hy.FormatError:
            refused += 1
    assert refused > count / 4
