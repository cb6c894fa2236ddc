"""Once torchvision is imported, transformers uses it too. So its checks get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_vision_gives_what_torchvision_does():
    if "HYBRID_TIMM" not in os.environ and not os.environ.get("CI"):
        pytest.skip("set HYBRID_TIMM to a folder after `pip install --no-deps --target FOLDER torchvision`")
    root = Path(__file__).parents[2]
    paths = os.pathsep.join([str(root), os.environ["HYBRID_TIMM"], os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("vision_checks.py")]
    job = subprocess.run(command, cwd=root, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout
