"""The manual and the reference build into a site that is whole, and works offline."""

import functools
import re
import subprocess
import sys
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.inspection.conftest import browser  # noqa: F401
from tests.test_docstrings import UNIMPORTED, docstring_of, public_objects
from tests.test_public_names import exported

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


@functools.cache
def ids_in(page):
    return set(re.findall(r' id="([^"]+)"', page.read_text("utf-8")))


def check_names(site):
    """A name that several modules offer needs one entry, and an inherited method that of its base."""
    ids = set().union(*map(ids_in, site.glob("reference/*.html")))
    objects = public_objects()
    keys = {path: (path.rpartition(".")[2], docstring_of(path, each)) for path, each in objects.items()}
    listed = {key for path, key in keys.items() if path in ids or f"module-{path}" in ids}
    assert [path for path, key in keys.items() if key not in listed] == []
    assert {f"{path}.{name}" for path in UNIMPORTED for name in exported(path)} < ids


def check_links(site):
    pages = list(site.rglob("*.html"))
    assert {page.stem for page in pages} > {page.stem for page in (ROOT / "docs").glob("*.md")}
    for page in pages:
        for tag, link in set(re.findall(r'<(\w+) [^>]*?\b(?:href|src)="([^"]+)"', page.read_text("utf-8"))):
            url = urlsplit(unescape(link))
            if url.scheme:
                assert tag == "a", f"{page.name} loads {link}"
                continue
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            assert target.is_file() and target.is_relative_to(site), f"{page.name}: {link}"
            assert not url.fragment or unquote(url.fragment) in ids_in(target), f"{page.name}: {link}"


def check_search(site, page):
    for words, target in {
        "Conv2d": "reference/nn.html#hybrid.nn.Conv2d",
        "logcumsumexp": "reference/functions.html#hybrid.logcumsumexp",
        "mpiexec": "cluster.html",
    }.items():
        page.goto((site / "index.html").as_uri())
        page.fill("input[name=q]", words)
        page.keyboard.press("Enter")
        page.locator(f'#search-results a[href^="{target}"]').first.click()
        page.wait_for_url(f"**/{target}")


def test_the_site(tmp_path, browser):  # noqa: F811
    """One test, so that workers do not each build it."""
    site = tmp_path.resolve() / "site"
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", ROOT / "docs", site]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    check_names(site)
    check_links(site)
    with browser.new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        check_search(site, page)
    assert not errors
