import os
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder for exported models: the one that HYBRID_MODELS names, or else a temporary one."""
    return Path(os.environ.get("HYBRID_MODELS") or tmp_path_factory.mktemp("models"))
