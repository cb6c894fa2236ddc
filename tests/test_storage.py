"""Checkpoints, and the gem's .grx files."""

import json
import math
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import hybrid as hy
from hybrid import nn
from hybrid.utils.data import DataLoader, TensorDataset
from tests.peers import array, assert_close

GRX = Path(__file__).parents[2] / "shared" / "grx"


def checkpoint():
    return {
        "model": {"a.b": hy.arange(6.0).view(2, 3).T, "a": {"b": hy.tensor(True)}},
        7: [1, 2.5, -math.inf, None, "é", (True, 1 << 70), np.arange(2, dtype=np.uint8), hy.zeros(0, 2).half()],
    }


def test_nesting_and_types_survive(tmp_path):
    hy.save(checkpoint(), tmp_path / "run")
    assert repr(hy.load(tmp_path / "run", "cpu")) == repr(checkpoint())
    hy.save(hy.ones(2, dtype=hy.bfloat16), tmp_path / "run")
    assert hy.load(tmp_path / "run").add_(1).float().tolist() == [2, 2]


def test_a_file_of_format_version_1_still_loads():
    assert repr(hy.load(Path(__file__).parent / "data" / "checkpoint-v1.safetensors")) == repr(checkpoint())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_resumed_run_continues_bit_for_bit(tmp_path, compiled):
    def start(seed):
        hy.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = hy.optim.AdamW(model.parameters(), lr=0.05)
        return {"model": model, "optimizer": optimizer, "schedule": hy.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)}

    def train(model, optimizer, schedule):
        def step(x, y):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

        run, x = hy.jit(step) if compiled else step, hy.arange(64.0).view(16, 4).sin()
        for _ in range(2):
            for batch in DataLoader(TensorDataset(x, x[:, :1]), 8, shuffle=True):
                run(*batch)
            schedule.step()
        return [value.tolist() for value in model.state_dict().values()]

    first = start(0)
    halfway = train(**first)
    hy.save({name: part.state_dict() for name, part in first.items()} | {"rng": hy.get_rng_state()}, tmp_path / "run")
    expected, second, saved = train(**first), start(1), hy.load(tmp_path / "run")
    for name, part in second.items():
        part.load_state_dict(saved[name])
    hy.set_rng_state(saved["rng"])
    assert train(**second) == expected != halfway


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_travel_to_and_from_pytorch(tmp_path, dtype):
    ours, theirs = (lib.nn.Sequential(lib.nn.Conv1d(2, 3, 2), lib.nn.BatchNorm1d(3)).eval() for lib in (hy, torch))
    safetensors.torch.save_file(theirs.to(dtype).state_dict(), tmp_path / "theirs")
    ours.load_state_dict(hy.load(tmp_path / "theirs"))
    assert_close(ours(hy.ones(1, 2, 4)), theirs.float()(torch.ones(1, 2, 4)), 1e-6)
    nn.init.normal_(ours[0].weight)
    hy.save(ours.state_dict(), tmp_path / "ours")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"))
    assert_close(ours[0].weight, theirs[0].weight, 0)


def test_no_damage_gives_other_values(tmp_path):
    path = tmp_path / "run"
    hy.save({"w": hy.arange(4.0), "epoch": 3}, path)
    content = path.read_bytes()
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content))]
    refused = 0
    for damaged in [*flipped, *(content[:at] for at in range(len(content))), content + b"x"]:
        path.write_bytes(damaged)
        try:
            loaded = hy.load(path)
        except hy.FormatError:
            refused += 1
        else:
            assert loaded["w"].tolist() == [0, 1, 2, 3] and loaded["epoch"] == 3
    assert refused > 1.9 * len(content)


def test_foreign_files_are_refused_with_the_cause(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps({}))
    safetensors.numpy.save_file({}, tmp_path / "newer", {"hybrid.version": "3"})
    safetensors.torch.save_file({"w": torch.zeros(1, dtype=torch.float8_e5m2)}, tmp_path / "float8")
    for name, cause in (("pickle", "torch.save"), ("newer", "1 or 2, got '3'"), ("float8", "F8_E5M2")):
        with pytest.raises(hy.FormatError, match=cause):
            hy.load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path, endless = tmp_path / "run", []
    endless.append(endless)
    hy.save(1, path)
    for unfit, cause in (
        ({"model": lambda x: x}, "state_dict"),
        (endless, "nests at most"),
        ({(1,): 2}, "keys"),
        (np.ma.ones(1), "Masked"),
    ):
        with pytest.raises(hy.ArgumentError, match=cause):
            hy.save(unfit, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        hy.save(2, path)
    assert hy.load(path) == 1 and list(tmp_path.iterdir()) == [path]


GEM_MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)),
    "square": lambda: nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 1)),
    "embedding": lambda: nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(4, 2)),
}


@pytest.mark.skipif(not GRX.is_dir(), reason="needs the gem's own files")
@pytest.mark.parametrize("name", GEM_MODELS)
def test_the_gems_files_predict_and_are_written_back(tmp_path, name):
    model, recorded = GEM_MODELS[name]().double(), json.loads((GRX / f"{name}.json").read_text())
    hy.grx.load(model, GRX / f"{name}.grx")
    predicted = model(hy.tensor(np.array(recorded["input"])))
    np.testing.assert_allclose(array(predicted), recorded["output"], rtol=0, atol=1e-12)
    hy.grx.save(model, tmp_path / "copy.grx")
    assert (tmp_path / "copy.grx").read_bytes() == (GRX / f"{name}.grx").read_bytes()


def test_grx_layout_follows_the_order_of_assignment(tmp_path):
    model = nn.Module()
    model.layer, model.gain = nn.Linear(3, 2, bias=False), nn.Parameter(hy.tensor([7.0]))
    model.layer.weight.data = hy.tensor([[1.0, 2, 3], [4, 5, 6]])
    hy.grx.save(model, tmp_path / "w.grx")
    assert (tmp_path / "w.grx").read_bytes() == b"".join(
        [
            b"GRX1" + bytes.fromhex("00000000 00000002  0002 00000002 00000003 0000000000000006"),
            np.array([1, 4, 2, 5, 3, 6], "<f8").tobytes(),
            bytes.fromhex("0001 00000001 0000000000000001") + np.array([7], "<f8").tobytes(),
        ]
    )


def test_grx_refuses_to_lose_statistics(tmp_path):
    with pytest.raises(hy.ArgumentError, match="would lose running_mean"):
        hy.grx.save(nn.BatchNorm1d(2), tmp_path / "w.grx")
    assert not list(tmp_path.iterdir())


def test_a_bad_grx_file_leaves_the_model_as_it_was(tmp_path):
    path, model = tmp_path / "w.grx", nn.Linear(2, 3)
    before = model.weight.clone()
    hy.grx.save(nn.Linear(2, 3), path)
    content = path.read_bytes()
    for damaged in [*(content[:at] for at in range(len(content))), content + b"\0", b"GRX2" + content[4:]]:
        path.write_bytes(damaged)
        with pytest.raises(hy.FormatError):
            hy.grx.load(model, path)
    for other in (nn.Linear(3, 2), nn.Linear(2, 3, bias=False)):
        hy.grx.save(other, path)
        with pytest.raises(hy.ShapeError, match="expected"):
            hy.grx.load(model, path)
    assert model.weight.equal(before)


def peak_bytes(action):
    assert hy.save and hy.load and hy.grx  # their imports must not count
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_makes_no_copy_and_loading_one(tmp_path):
    values = np.arange(1 << 22, dtype=np.float32).reshape(1, 2048, 2048)
    state = {"plain": hy.from_numpy(values), "turned": hy.from_numpy(values).mT, "swapped": values.astype(">f4")}
    layer, loaded = nn.Linear(2048, 2048), {}
    assert peak_bytes(lambda: hy.save(state, tmp_path / "run")) < values.nbytes / 4
    assert peak_bytes(lambda: hy.grx.save(layer, tmp_path / "w.grx")) < values.nbytes / 4
    assert peak_bytes(lambda: loaded.update(hy.load(tmp_path / "run"))) < 3.1 * values.nbytes
    for other in (loaded, safetensors.numpy.load_file(tmp_path / "run")):
        assert all(np.array_equal(other[name], each) for name, each in state.items())


@pytest.mark.parametrize(
    "start", [b"", b"GGUF\3\0\0\0", b"PK\3\4", b"\0\0\0\5\0\0\0\0", b"\2\0\0\0\0\0\0\0{}", b"GRX1" + bytes(8)]
)
def test_a_large_foreign_file_is_refused_from_its_header(tmp_path, start):
    (path := tmp_path / "large").write_bytes(start)
    os.truncate(path, 1 << 27)

    def refuse():
        for load in (hy.load, lambda path: hy.grx.load(nn.ReLU(), path)):
            with pytest.raises(hy.FormatError):
                load(path)

    assert peak_bytes(refuse) < 1 << 20


def test_a_saved_tensor_goes_on_training(tmp_path):
    hy.save([nn.Parameter(hy.ones(1)), hy.ones(1, requires_grad=True), hy.ones(1)], tmp_path / "run")
    kinds = [(type(each), each.requires_grad) for each in hy.load(tmp_path / "run")]
    assert kinds == [(nn.Parameter, True), (hy.Tensor, True), (hy.Tensor, False)]


def test_a_checkpoint_keeps_each_modules_version(tmp_path):
    class Versioned(nn.Module):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *others):
            self.seen = metadata["version"]

    model = nn.Sequential(Versioned())
    hy.save({"model": model.state_dict()}, tmp_path / "run")
    model.load_state_dict(hy.load(tmp_path / "run")["model"])
    assert model[0].seen == 3


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("count", [1000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_mutated_files_load_or_are_refused_within_bounds(count):
    command = [sys.executable, "-m", "tests.fuzzed_files", str(count)]
    job = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    outcomes = json.loads(job.stdout)
    assert outcomes["refused"] > count / 2 and outcomes["loaded"] > count / 20
