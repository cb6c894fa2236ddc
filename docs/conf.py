"""Builds the manual and the reference as a site: `sphinx-build docs build/site`."""

import inspect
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
html_show_search_summary = False  # a page that is opened as a file may not fetch the others

toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
autodoc_mock_imports = ["einops", "ray", "tensorboardX"]
sys.modules["mpi4py"] = MagicMock()  # importing it would start MPI, and autodoc's mock upsets our exit hook
for name in ("device", "dtype", "layout", "memory_format"):
    getattr(hybrid, name).__name__ = name  # or autodoc would say only that it is an alias


def drop_borrowed(app: Sphinx, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """A constant such as a dictionary, or a field of a named tuple, has only Python's docstring for its type."""
    is_pythons = type(value).__module__.partition(".")[0] != "hybrid"
    if what in ("attribute", "data") and is_pythons and lines and lines[0] in (value.__doc__ or ""):
        lines.clear()


def layer_signature(app: Sphinx, what: str, name: str, value: Any, *_: object) -> tuple[str, None] | None:
    """autodoc would show the arguments of `Module.__new__`, which takes any."""
    if what != "class" or not issubclass(value, hybrid.nn.Module):
        return None
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value.__init__).parameters.values()]
    return str(inspect.Signature(parameters[1:])), None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", drop_borrowed)
    app.connect("autodoc-process-signature", layer_signature)
