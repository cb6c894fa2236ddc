"""Builds the manual and the reference as a site: `sphinx-build docs build/site`."""

import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parent.parent))  # the reference describes this checkout

import hybrid

project, release = "hybrid", hybrid.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
default_role = "code"
smartquotes = False  # docstrings quote Python's strings
html_theme = "furo"
html_title = f"hybrid {release}"
html_copy_source = html_show_copyright = False

add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
autodoc_mock_imports = ["ray", "tensorboardX"]
sys.modules["mpi4py"] = MagicMock()  # importing it would start MPI, and autodoc's mock upsets our exit hook


def drop_borrowed(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """A constant such as a dictionary, or a field of a named tuple, has only Python's docstring for its type."""
    is_pythons = type(value).__module__.partition(".")[0] != "hybrid"
    if what in ("attribute", "data") and is_pythons and lines and lines[0] in (value.__doc__ or ""):
        lines.clear()


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", drop_borrowed)
