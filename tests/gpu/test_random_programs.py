import pytest

from tests.random_programs.paths import assert_all_right


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("path", ["gpu", "gpu_eager"])
def test_matches_pytorch(path, seeds):
    assert_all_right(seeds, path)
