import os

import pytest

import hybrid as hy


@pytest.fixture(scope="session", autouse=True)
def baseline_device():
    """Every test here runs within the limits that WebGPU guarantees, whatever the adapter offers."""
    if not hy.gpu.is_available():
        reason = "there is no GPU adapter; on Debian, mesa-vulkan-drivers has a software one"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    hy.gpu.select(baseline_limits=True)
