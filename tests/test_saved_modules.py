"""`save` and `load` with file objects and whole modules."""

import argparse
import dataclasses
import enum
import gzip
import io
import json
import math
import os
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.nn.graph_module import Part
from hybrid.optim.swa_utils import AveragedModel
from hybrid.serialization import get_safe_globals, safe_globals
from hybrid.training.checkpoints import _checksum
from tests import manual
from tests.layer_table import BY_RANK, IMAGE, LAYERS, RARE_LAYERS, ROWS, Layer, given, plain
from tests.op_table import Index
from tests.peers import assert_close, flattened

DATA = Path(__file__).parent / "data"
KEPT_TYPES = [
    hy.bool, hy.uint8, hy.uint16, hy.uint32, hy.uint64, hy.int8, hy.int16, hy.int32, hy.int64, hy.float16, hy.bfloat16,
    hy.float32, hy.float64,
]  # fmt: skip
Mode, Level = enum.Enum("Mode", "fast"), enum.IntEnum("Level", "low")


@dataclasses.dataclass
class Config:
    width: int = 4


class Settings:
    pass


class Closing(nn.Module):
    def __del__(self):
        pass


class Language(nn.Module):
    made = 0

    def __init__(self, config):
        super().__init__()
        Language.made += 1
        self.config, self.activation = config, F.gelu
        self.encoder, self.decoder = nn.Embedding(9, config.width), nn.Linear(config.width, 9)
        self.decoder.weight = self.encoder.weight
        self.rnn, self.drop = nn.LSTM(4, 4), nn.Dropout(0.5)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2)
        self.again = nn.ModuleDict({"rnn": self.rnn})
        self.register_buffer("shift", hy.randn(4), persistent=False)

    def forward(self, ids):
        return self.decoder(self.activation(self.layers(self.rnn(self.drop(self.encoder(ids) + self.shift))[0])))


def through_memory(value, **options):
    hy.save(value, stream := io.BytesIO())
    return hy.load(io.BytesIO(stream.getvalue()), **options)


def with_tree(tree):
    text = json.dumps(tree)
    metadata = {"hybrid.version": "2", "hybrid.tree": text, "hybrid.crc32": _checksum(text, {})}
    return io.BytesIO(safetensors.numpy.save({}, metadata))


def test_a_whole_module_comes_back_without_its_constructor(tmp_path):
    model, ids = Language(Config()).eval(), hy.tensor([[1, 2], [3, 4]])
    with open(tmp_path / "model.pt", "wb") as file:
        hy.save(model, file)
    made = Language.made
    with open(tmp_path / "model.pt", "rb") as file:
        twin = hy.load(file, map_location="cpu")
    assert Language.made == made and type(twin) is Language and twin.config == Config() and repr(twin) == repr(model)
    assert twin(ids).equal(model(ids)) and list(twin.state_dict()) == list(model.state_dict())
    assert twin.decoder.weight is twin.encoder.weight and twin.again["rnn"] is twin.rnn
    twin.train()(ids).sum().backward()
    assert all(each.grad is not None for each in twin.parameters())
    assert "encoder.weight" in safetensors.numpy.load_file(tmp_path / "model.pt")


def kept():
    """What checkpoint-v2.safetensors holds: each kind of entry, and each type of tensor."""
    first, second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    first.weight.data, first.bias.data, second.weight = hy.arange(4.0).view(2, 2), hy.ones(2), first.weight
    first.bias.requires_grad_(False)
    model, holder = nn.Sequential(first, nn.ReLU(), second), nn.Module()
    holder.turn = nn.Parameter(hy.complex(hy.ones(1), hy.zeros(1)))
    holder.register_buffer("scratch", hy.ones(1), persistent=False)
    holder.lazy, holder.tables = nn.LazyLinear(3), nn.ParameterDict({"a": hy.ones(1)})
    names = [hy.int8, hy.device("cpu"), Path("runs"), F.relu, hy.tanh, nn.Linear]
    numbers = [1 << 70, 2.5, True, None, "é", math.inf, -math.inf, math.nan, {7: (), "7": []}, {1}, frozenset("a")]
    tensors = [hy.arange(2).to(dtype) for dtype in KEPT_TYPES] + [hy.ones((), requires_grad=True), np.ones((0, 2))]
    tensors += [hy.complex(hy.ones(2), hy.arange(2.0)), hy.eye(2).to_sparse()]
    tensors += [{"a.b": hy.ones(1), "a": {"b": hy.eye(1)}}]  # two of one name
    objects = argparse.Namespace(a=types.SimpleNamespace(b=Config(3)))
    return [model, model, holder, nn.BatchNorm1d(1).state_dict(), names, numbers, tensors, objects]


def test_a_file_of_format_version_2_still_loads():
    model, again, holder, state, *_ = loaded = hy.load(DATA / "checkpoint-v2.safetensors")
    assert repr(loaded) == repr(kept()) == repr(through_memory(kept()))
    assert model(hy.ones(2)).tolist() == [6, 22] and model is again and model[0].weight is model[2].weight
    assert [each.requires_grad for each in model.parameters()] == [True, False]
    assert state._metadata == {"": {"version": 2}} and holder.turn.tolist() == [1 + 0j]
    assert holder.lazy(hy.ones(5)).shape == (3,) and holder.scratch.item() == 1
    assert list(holder.state_dict()) == ["turn", "lazy.weight", "lazy.bias", "tables.a"]


KEPT_LAYERS = [
    *LAYERS,
    *RARE_LAYERS,
    *(plain(f"{name}Dropout", IMAGE) for name in ("Alpha", "FeatureAlpha")),
    *(plain(f"Dropout{rank}", shape) for rank, shape in BY_RANK.items()),
    *(given(f"{name}Loss", [ROWS, ROWS], None) for name in ("L1", "SmoothL1", "Huber", "BCEWithLogits")),
    *(given(f"{name}Loss", [ROWS, ROWS], lambda f, x, y: f(x.sigmoid(), y.sigmoid())) for name in ("BCE", "KLDiv")),
    *(given(f"{name}Loss", [ROWS, Index((3,), 8)], None) for name in ("NLL", "CrossEntropy")),
    given("TripletMarginWithDistanceLoss", [ROWS] * 3, None, swap=True),
    plain("SyncBatchNorm", IMAGE, 4),
    Layer("AveragedModel", lambda nn: AveragedModel(nn.Linear(8, 2)), [ROWS]),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_layers_of_format_version_2_still_work():
    """A layer's attributes are part of the format. The file has those of the table that could be saved, by name."""
    with gzip.open(DATA / "checkpoint-v2-layers.safetensors.gz") as file:
        stored = hy.load(file)
    table = {layer.name: layer for layer in KEPT_LAYERS}
    assert len(stored) > 170
    for name, old in stored.items():
        layer, results = table[name], []
        (new := layer.make(nn)).load_state_dict(old.state_dict())
        for module in (old, new):
            hy.manual_seed(0)
            results.append(flattened(layer.call(module, *map(hy.tensor, layer.arrays("float32")))))
        assert repr(old) == repr(new)
        for pair in zip(*results, strict=True):
            assert_close(*pair, 1e-5)


def test_the_checksum_is_the_manuals():
    with safetensors.safe_open(DATA / "checkpoint-v1.safetensors", "numpy") as file:
        metadata, arrays = file.metadata(), {name: file.get_tensor(name) for name in sorted(file.keys())}
    parts = [f"{name}{x.dtype}{x.shape}".encode() + x.tobytes() for name, x in arrays.items()]
    assert metadata["hybrid.crc32"] == f"{zlib.crc32(b''.join([metadata['hybrid.tree'].encode(), *parts])):08x}"


def test_a_parameter_with_an_attribute_called_mask_is_saved():
    weight = nn.Parameter(hy.ones(1))
    weight.mask = hy.zeros(1)
    assert through_memory(weight).tolist() == [1]


def test_only_what_needs_version_2_gets_it(tmp_path):
    for value, version in ((nn.Linear(1, 1).state_dict(), "1"), (nn.Linear(1, 1), "2")):
        hy.save(value, tmp_path / "run")
        with safetensors.safe_open(tmp_path / "run", "numpy") as file:
            assert file.metadata()["hybrid.version"] == version


def test_other_classes_and_functions_need_the_callers_word():
    with pytest.raises(hy.FormatError, match="safe_globals"):
        through_memory(Settings())
    with pytest.raises(hy.FormatError, match="could call"):
        through_memory(kept, weights_only=False)
    with safe_globals([Settings, kept]):
        assert type(through_memory(Settings())) is Settings and through_memory(kept) is kept
    assert type(through_memory(Settings(), weights_only=False)) is Settings and not get_safe_globals()


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"object": "tabnanny:Whitespace", "attributes": {}}, "imports nothing"),
        ({"object": "os:getcwd", "attributes": {}}, "without running code"),
        ({"object": "builtins:dict", "attributes": {}}, "without running code"),
        ({"object": f"{__name__}:Closing", "attributes": {}}, "without running code"),
        ({"object": "hybrid.nn:ReLU", "attributes": {"forward": {"callable": "os:getcwd"}}}, "could call"),
        ({"object": "hybrid.nn:ReLU", "attributes": {"_modules": 1}}, "malformed"),
        ({"callable": "hybrid:save"}, "could call"),
        ({"again": 0}, "malformed"),
        ({"complex": [1, 2]}, "malformed"),
        ({"sparse": [1, None], "shape": []}, "malformed"),
    ],
)
def test_a_file_cannot_choose_code(tree, cause):
    with pytest.raises(hy.FormatError, match=cause):
        hy.load(with_tree(tree), weights_only=False)
    assert "tabnanny" not in sys.modules


def test_what_cannot_come_back_is_not_saved():
    class Local(nn.Module):
        pass

    hooked = nn.ReLU()
    hooked.register_forward_hook(print)
    for unfit in (Local(), Closing(), hooked, Mode.fast, Config(Level.low), hy.channels_last, Part()):
        with pytest.raises(hy.ArgumentError, match="state_dict"):
            hy.save(unfit, stream := io.BytesIO())
        assert not stream.getvalue()


def test_streams_of_all_kinds(tmp_path):
    value = {"w": hy.arange(3.0), "b": hy.tensor([True])}
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as pipe:
        hy.save(value, pipe)
    with open(reading, "rb") as pipe:
        assert repr(hy.load(pipe)) == repr(value)
    with gzip.open(tmp_path / "run.gz", "wb") as file:
        file.write(b"before")
        hy.save(value, file)
    with gzip.open(tmp_path / "run.gz") as file:
        assert file.read(6) == b"before" and repr(hy.load(file)) == repr(value)
    with pytest.raises(hy.ArgumentError, match="binary"):
        hy.save(value, io.StringIO())
    with pytest.raises(hy.ArgumentError, match="mmap needs a path"):
        hy.load(io.BytesIO(), mmap=True)


def test_writes_to_a_mapped_tensor_leave_the_file_alone(tmp_path):
    hy.save({"w": hy.ones(3)}, tmp_path / "run")
    assert hy.load(tmp_path / "run", mmap=True)["w"].add_(1).tolist() == [2] * 3
    assert hy.load(tmp_path / "run")["w"].tolist() == [1] * 3


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.follow(Path(__file__).parents[1] / "docs" / "checkpoints.md")
