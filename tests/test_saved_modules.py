"""`save` and `load` with file objects and whole modules."""

import argparse
import dataclasses
import gzip
import io
import json
import os
import sys
import types
from pathlib import Path

import pytest
import safetensors.numpy

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from hybrid.serialization import get_safe_globals, safe_globals
from hybrid.training.checkpoints import _checksum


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
    first, second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    first.weight.data, first.bias.data, second.weight = hy.arange(4.0).view(2, 2), hy.ones(2), first.weight
    others = [{1, "a"}, frozenset([2]), hy.int8, hy.device("cpu"), Path("runs"), F.relu, nn.Linear]
    return nn.Sequential(first, nn.ReLU(), second), others, argparse.Namespace(a=types.SimpleNamespace(b=1))


def test_a_file_of_format_version_2_still_loads():
    model, *rest = hy.load(Path(__file__).parent / "data" / "checkpoint-v2.safetensors")
    assert model(hy.ones(2)).tolist() == [6, 22] and model[0].weight is model[2].weight and rest == list(kept()[1:])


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
    for unfit in (Local(), Closing(), hooked):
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
