"""The wheel gives the same results on other Pythons, on Windows and on Arm. `.ci/pythons` installs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from tests.emulators import qemu, wine
from tests.inspection.conftest import missing
from tests.platforms import tour
from tests.text.tiny_models import write_llama

pytestmark = pytest.mark.slow

# What each says of itself. The free-threaded one says so only if no import has turned the GIL back on.
PYTHONS = {
    **{version: f"linux x86_64 {version}" for version in ("3.12", "3.13", "3.14", "3.14t")},
    "windows": "win32 AMD64 3.12",
    "arm": "linux aarch64 3.12",
}


def command_for(name):
    if "HYBRID_PYTHONS" not in os.environ:
        missing("HYBRID_PYTHONS does not name a folder that .ci/pythons filled")
    prefix = Path(os.environ["HYBRID_PYTHONS"], name).resolve()
    if name == "windows":
        return ["env", f"WINEPATH=Z:{prefix};Z:{prefix}/Library/bin", *wine(), prefix / "python.exe"]
    emulator = qemu(sysroot=prefix / "aarch64-conda-linux-gnu" / "sysroot") if name == "arm" else []
    return [*emulator, prefix / "bin" / "python"]


def prepare(work):
    (folder := work / tour.FOLDER).mkdir()
    (folder / "llama").mkdir()
    write_llama(folder / "llama")
    tour.network().save(folder / "net.hyb")
    hy.onnx.save(hy.trace(tour.Net(), tour.images(2), dynamic=[{0: "batch"}]), folder / "net.onnx")
    shutil.copy(tour.__file__, work)


def toured(python, work, stage, **environment):
    """What the tour printed, and its numbers."""
    environment = os.environ | {"PYTHONPATH": "", "HYBRID_CACHE_DIR": "cache", "LC_ALL": "C.UTF-8"} | environment
    command = [*python, "-W", "error", "tour.py", stage]
    done = subprocess.run(
        command, cwd=work, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=900
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(), dict(np.load(work / f"{stage}.npz"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    prepare(work := tmp_path_factory.mktemp("inputs"))
    return work


@pytest.fixture(scope="module")
def expected(inputs, tmp_path_factory):
    """The numbers of this Python and this checkout, which all other tests check."""
    work = shutil.copytree(inputs, tmp_path_factory.mktemp("expected"), dirs_exist_ok=True)
    return toured([sys.executable], work, "first", PYTHONPATH=str(Path(__file__).parents[2]))[1]


@pytest.mark.parametrize("name", PYTHONS)
def test_the_tour(name, request, tmp_path):
    python, expected = command_for(name), request.getfixturevalue("expected")
    shutil.copytree(request.getfixturevalue("inputs"), tmp_path, dirs_exist_ok=True)
    for stage, parts in tour.PARTS.items():
        printed, results = toured(python, tmp_path, stage)
        assert printed.strip() == f"{PYTHONS[name]} site-packages"
        for part in (each.__name__ for each in parts):
            tour.assert_close(results[part], expected[part], about=part)
    saved_there = hy.Program.load(tmp_path / tour.FOLDER / "saved here.hyb")
    tour.assert_close(saved_there(tour.images(3)), expected["saving"])
