import gc
import os
import random
import signal
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import hybrid as hy
from hybrid.codegen.wgsl.language.module import Module
from tests.tint import tint

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def seed_all():
    """What a test or its fixtures draw must not depend on the tests that ran before it."""
    hy.manual_seed(0), random.seed(0), np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collectstart():
    seed_all()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_all()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    seed_all()


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests compile for themselves, and leave the user's cache alone."""
    os.environ["HYBRID_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session", autouse=True)
def baseline_device():
    """Every test runs within the limits that WebGPU guarantees, whatever the adapter offers."""
    if hy.gpu.is_available():
        hy.gpu.select(baseline_limits=True)


@pytest.fixture(scope="session", autouse=True)
def unchecked_shaders(tmp_path_factory):
    """In CI, every shader that any test generates must pass a browser's compiler, after the last test."""
    sources, finish = set(), Module.finish

    def noted(module):
        sources.add((shader := finish(module)).source)
        return shader

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Module, "finish", noted)
        yield sources
    if sources and os.environ.get("CI") == "true":
        with tint(tmp_path_factory.mktemp("tint")) as errors_of:
            assert errors_of(sources) == []


@pytest.fixture
def frozen_heap():
    """For timings: a full collection would otherwise walk all that earlier tests left behind, PyTorch included."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
