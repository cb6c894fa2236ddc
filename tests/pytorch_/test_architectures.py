"""Well-known designs compile from PyTorch, and agree with it at other sizes than the example's."""

import pytest

from tests.pytorch_.architectures import ARCHITECTURES, SIZES, TEXT, check, tokens


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    check(ARCHITECTURES[name])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_decoder_takes_one_token_although_its_python_asks_for_the_sizes():
    inputs = lambda batch, length: {"input_ids": tokens(batch, length)["input_ids"]}  # noqa: E731
    unmasked = ARCHITECTURES["llama"]._replace(inputs=inputs, dynamic={"input_ids": TEXT})
    check(unmasked, [*SIZES[:2], {"batch": 1, "length": 1}, {"batch": 2, "length": 1}])
