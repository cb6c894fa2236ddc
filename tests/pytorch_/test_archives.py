"""`.pt2` files on the command line, and the code that one may hold."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import hybrid as hy
from hybrid.cli import main
from hybrid.model_files import load_program

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(3, 2), torch.tensor([1.0, -1.0])

    def forward(self, x, *, shift):
        y = self.layer(x if x.shape[0] % 2 == 0 else -x) * self.table
        y[:, 0] += shift
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return {"y": y.masked_fill(y > 2, float("-inf")), "best": y.max(1)[1]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("archive") / "model.pt2", Model()
    example = (torch.ones(4, 3),), {"shift": torch.ones(())}
    torch.export.save(torch.export.export(model, *example, dynamic_shapes=({0: Dim.AUTO}, None)), path)
    return path, model


def rewritten(path, destination, ending, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(destination, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
        assert any(old.read(name) != change(old.read(name)) for name in old.namelist() if name.endswith(ending))
    return destination


def test_the_commands_take_one(saved, tmp_path):
    path, model = saved
    x, shift = torch.randn(6, 3), torch.tensor(0.5)
    np.savez(tmp_path / "in.npz", x=x, shift=shift)
    assert not main(["compile", str(path), "-o", str(tmp_path / "model.hyb"), "--size", "x_0=6"])
    for file in (path, tmp_path / "model.hyb"):
        assert not main(["run", str(file), str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")])
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], model(x, shift=shift)["y"].detach(), atol=1e-5)
    program = hy.Program.load(tmp_path / "model.hyb")
    assert program.inputs[0].shape == (6, 3) and list(program(x, shift=shift)) == ["y", "best"]
    assert "layer" in {kernel.origin.module for kernel in program.kernels}
    with pytest.raises(hy.ShapeError, match="exported for sizes with"):
        load_program(path)(x[:5], shift)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Symbol(", "CODE or Symbol("),
        ("Symbol(", 'Max("CODE", 1) + Symbol('),
        ("(L['x']", "CODE or (L['x']"),
        ("torch.ops.aten.linear.default", "torch.os.system"),
        ("torch.ops.aten.linear.default", "torch.ops.aten.save.default"),
        ("linear\0", "a=CODE;b\0"),
        ("layer.weight", "__class__.weight"),
        ("shift\0]}", "shift=CODE\0]}"),
    ],
)
def test_code_in_the_graph_is_refused(saved, tmp_path, old, new):
    def in_json(text):
        return json.dumps(text.replace("CODE", f"open('{tmp_path}/ran', 'w')"))[1:-1].replace("\\u0000", '"').encode()

    path = rewritten(
        saved[0], tmp_path / "bad.pt2", "models/model.json", lambda x: x.replace(in_json(old), in_json(new))
    )
    with pytest.raises((hy.FormatError, hy.UnsupportedError), match="cannot load"):
        load_program(path)
    assert not (tmp_path / "ran").exists()


def test_pickles_are_never_read(saved, tmp_path):
    path = rewritten(saved[0], tmp_path / "a.pt2", "model.pt", lambda _: pickle.dumps(Touch(tmp_path / "ran")))
    assert len(load_program(path).inputs) == 2
    path = rewritten(
        saved[0], tmp_path / "b.pt2", "weights_config.json", lambda x: x.replace(b'e": false', b'e": true')
    )
    with pytest.raises(hy.UnsupportedError, match="pickled object"):
        load_program(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ending", ["models/model.json", "weight_0"])
def test_a_damaged_file_is_refused(saved, tmp_path, ending):
    with pytest.raises(hy.FormatError, match="cannot load"):
        load_program(rewritten(saved[0], tmp_path / "cut.pt2", ending, lambda data: data[: len(data) // 2]))
