import os

import pytest

import hybrid as hy


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    if not hy.gpu.is_available():
        reason = "there is no GPU adapter; on Debian, mesa-vulkan-drivers has a software one"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
