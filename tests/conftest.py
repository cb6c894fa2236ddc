import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import hybrid as hy

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests compile for themselves, and leave the user's cache alone."""
    os.environ["HYBRID_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session", autouse=True)
def baseline_device():
    """Every test runs within the limits that WebGPU guarantees, whatever the adapter offers."""
    if hy.gpu.is_available():
        hy.gpu.select(baseline_limits=True)


@pytest.fixture
def frozen_heap():
    """For timings: a full collection would otherwise walk all that earlier tests left behind, PyTorch included."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
