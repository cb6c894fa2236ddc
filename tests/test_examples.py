"""The training examples run, and each asserts that it learned."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FASHION = Path("/usr/share/datasets/fashion-mnist")


def run(name, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


def cookbook():
    spec = importlib.util.spec_from_file_location("cookbook", ROOT / "examples" / "cookbook.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("name", cookbook().RECIPES)
def test_recipe(name, capsys):
    cookbook().cook(name)
    assert re.fullmatch(rf"{name}: .+; compiled, it agrees\n", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir() and not os.environ.get("CI"), reason="needs dataset-fashion-mnist")
def test_fashion_mnist():
    result = run("fashion_mnist.py")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"10000 held-out images: ([\d.]+)%", result.stdout)[1]) >= 90


def test_fashion_mnist_says_what_is_missing(tmp_path):
    result = run("fashion_mnist.py", tmp_path)
    assert result.returncode == 1 and "install dataset-fashion-mnist" in result.stderr


@pytest.mark.slow
def test_char_transformer():
    result = run("char_transformer.py")
    assert result.returncode == 0, result.stderr
    written = result.stdout.splitlines()[-1]
    assert len(written) == 308 and {"the", "is", "of", "a", "and"} & set(written.split())


@pytest.mark.slow
def test_streaming():
    result = run("streaming.py")
    assert result.returncode == 0, result.stderr
    errors = list(map(float, re.findall(r"agrees? to (\S+)", result.stdout)))
    before, after = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", result.stdout).groups())
    assert len(errors) == 3 and max(errors) < 1e-4 and after < before / 3
