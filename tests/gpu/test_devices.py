"""Choosing an adapter and a device, and processes in which the GPU is missing, full or inherited."""

import dataclasses
import os
import subprocess
import sys

import pytest

import hybrid as hy
from hybrid.runtime.gpu import adapters, choice, device
from tests.gpu.support import floats


def output_of(script, **environment):
    command = [sys.executable, "-c", "import hybrid as hy, os, sys\n" + script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_the_adapter_describes_itself():
    adapter = hy.gpu.adapter()
    assert adapter in hy.gpu.adapters()
    assert adapter.name
    assert adapter.backend in ("Vulkan", "Metal", "D3D12")
    assert adapter.limits["max-buffer-size"] >= hy.gpu.limits()["max-buffer-size"]
    assert isinstance(adapter.features, frozenset)


def test_choosing_among_adapters():
    software = dataclasses.replace(hy.gpu.adapter(), name="Soft Pipe", kind="software")
    card, chip = (dataclasses.replace(software, name=f"{kind} 0", kind=kind) for kind in ("discrete", "integrated"))
    found = adapters.best_first([software, chip, card])
    assert found == (card, chip, software)
    assert [adapters.choose(found, wanted) for wanted in (None, 1, "2", "soft", chip)] == [
        card,
        chip,
        software,
        software,
        chip,
    ]
    with pytest.raises(hy.DeviceError, match="2: Soft Pipe"):
        adapters.choose(found, "quantum")
    with pytest.raises(hy.ArgumentError):
        adapters.choose(found, 1.5)


def test_the_environment_names_the_adapter_until_one_is_open(monkeypatch):
    monkeypatch.setenv("HYBRID_GPU", "quantum")
    in_use = hy.gpu.adapter()
    monkeypatch.setattr(device, "_device", None)
    with pytest.raises(hy.DeviceError, match="matches 'quantum'"):
        hy.gpu.adapter()
    monkeypatch.setenv("HYBRID_GPU", str(hy.gpu.adapters().index(in_use)))
    assert hy.gpu.adapter() == in_use


def test_the_device_is_shared_and_cannot_be_swapped():
    assert hy.gpu.select(hy.gpu.adapter(), baseline_limits=True) == hy.gpu.adapter()
    with pytest.raises(hy.DeviceError, match="already in use"):
        hy.gpu.select(baseline_limits=False)
    with pytest.raises(hy.ArgumentError, match="baseline_limits"):
        hy.gpu.select(baseline_limits="no")


@pytest.mark.parametrize("kind", ["software", "discrete"])
def test_auto_takes_the_gpu_only_for_hardware_and_enough_work(kind, monkeypatch):
    adapter = dataclasses.replace(hy.gpu.adapter(), kind=kind)
    monkeypatch.setattr(choice, "chosen_adapter", lambda: adapter)
    weights = hy.ones(1024, 1024)

    def chosen(x, then=hy.relu):
        return hy.compile(lambda x: then(x @ weights.to(x.dtype)), x, dynamic=[{0: "rows"}], device="auto").device

    assert chosen(floats(1, 1024)) == chosen(floats(512, 1024).astype("float64")) == "cpu"
    assert chosen(floats(512, 1024), lambda y: y.long() + 2**40) == "cpu"
    assert chosen(floats(512, 1024)) == ("gpu" if kind == "discrete" else "cpu")
    with pytest.raises(hy.ArgumentError, match="needs precision='float32'"):
        hy.compile(hy.exp, weights, device="auto", precision="int8")


@pytest.mark.skipif(sys.platform != "linux", reason="hides the Vulkan drivers, and elsewhere there are others")
def test_without_an_adapter():
    script = """
print("wgpu" in sys.modules, hy.gpu.is_available(), hy.compile(hy.exp, hy.ones(2), device="auto").device)
for attempt in (lambda: hy.ones(2).to("gpu"), lambda: hy.compile(hy.exp, hy.ones(2), device="gpu")):
    try:
        attempt()
    except hy.DeviceError as error:
        print(error)
"""
    first, *errors = output_of(script, VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull).splitlines()
    assert first == "False False cpu"
    assert ["mesa-vulkan-drivers" in error for error in errors] == [True, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    script = """
x = hy.ones(2, device="gpu")
if not os.fork():
    try:
        (x + 1).tolist()
    except hy.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print((x + 1).tolist())
"""
    error, result = output_of(script).splitlines()
    assert "spawn" in error
    assert result == "[2.0, 2.0]"


@pytest.mark.slow
def test_exhausted_memory_is_an_error_that_the_process_survives():
    if hy.gpu.adapter().is_hardware or sys.platform != "linux":
        pytest.skip("limits the process's memory, which only a software driver allocates from")
    script = """
import resource
one = hy.ones(1, device="gpu")
(one.expand(1 << 25) + 1)[0].item()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20), resource.RLIM_INFINITY))
kept = []
try:
    for _ in range(64):
        kept.append(one.expand(1 << 25) + 1)
except hy.DeviceError as error:
    print(error)
kept.clear()
hy.gpu.empty_cache()
print((one + 1).item())
"""
    error, result = output_of(script).splitlines()
    assert "out of memory" in error
    assert result == "2.0"


@pytest.mark.parametrize(
    ("expression", "message"),
    [("ones(4)[hy.tensor([7])] + 2", "index 7 is out of range"), ("ones(1).long() + (2**31 - 1)", "does not fit")],
)
@pytest.mark.slow
def test_the_first_fault_of_a_process_is_raised(expression, message):
    script = f"""
ones = lambda n: hy.ones(n, device="gpu")
try:
    print(({expression}).tolist())
except hy.Error as error:
    print(error)
"""
    assert message in output_of(script)


@pytest.mark.parametrize("first", ["program(array)", "program(x).tolist()"])
@pytest.mark.slow
def test_a_lost_device_says_so(first):
    script = f"""
from hybrid.runtime.gpu.device import shared_device
x = hy.ones(3, device="gpu")
array = x.numpy()
program = hy.compile(hy.exp, array, device="gpu")
for _ in range(4):  # so that the next call's commands are encoded ahead
    {first}
print(program._executable.fault())
shared_device().handle.destroy()
for attempt in (lambda: {first}, x.sin, x.tolist, lambda: hy.ones(999, device="gpu"), hy.gpu.synchronize):
    try:
        attempt()
    except hy.DeviceError as error:
        print(error)
print(program._executable.fault())
"""
    healthy, *errors = output_of(script).splitlines()
    assert healthy == "None"
    assert ["device is lost" in error for error in errors] == [True] * 6
