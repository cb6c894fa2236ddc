"""Complex tensors keep every digit, where the rows of `rare_ops.py` do not look."""

import numpy as np
import pytest
import torch

import hybrid as hy
from tests.peers import assert_close

ODD = 2**24 + 1  # float32 cannot hold it
CASES = {
    "a list": lambda lib, z: lib.as_tensor([0.1 + 0.2j], dtype=lib.complex128),
    "an integer": lambda lib, z: lib.tensor(ODD, dtype=lib.complex128),
    "a NumPy scalar": lambda lib, z: lib.tensor(np.complex128(0.1j)),
    "converted integers": lambda lib, z: lib.tensor([ODD]).type_as(z),
    "joined integers": lambda lib, z: lib.cat([lib.tensor([ODD]), z[0]]),
    "a number's powers": lambda lib, z: 0.1j**z.real,
    "powers of 0": lambda lib, z: lib.cat([lib.zeros_like(z) ** (z + 9), lib.zeros_like(z) ** 0j, z**z]),
    "a scaled sum in place": lambda lib, z: z.clone().add_(z, alpha=2),
    "vecdot": lambda lib, z: lib.linalg.vecdot(z, z + 1),
    "default lengths": lambda lib, z: lib.fft.irfft2(z, (-1, -1)) + 0j,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    values = np.random.default_rng(0).normal(size=(2, 4, 2))
    ours, theirs = (CASES[name](lib, lib.view_as_complex(lib.tensor(values))) for lib in (hy, torch))
    assert_close(ours, theirs, 1e-12)
