"""Well-known designs compile from PyTorch, and agree with it at other sizes than the example's."""

import pytest

from tests.pytorch_.architectures import ARCHITECTURES, check


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    check(ARCHITECTURES[name])
