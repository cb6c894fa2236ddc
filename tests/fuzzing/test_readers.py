"""Only hybrid's own errors come out of the readers that we wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = {"onnx_files": 300, "hyb_files": 200, "requests": 600}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize("times", [1, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("reader", QUICK)
def test_mutated_input(reader, times):
    command = [sys.executable, "-m", "tests.fuzzing", reader, "0", str(QUICK[reader] * times)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # each thread would reserve address space
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, stdout=-1, check=True)
    report = json.loads(finished.stdout)
    assert report["failures"] == {}
    assert len(report["outcomes"]) == 2  # some are taken, and some refused
