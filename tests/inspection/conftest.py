import os
import shutil

import pytest

import hybrid as hy
from tests.inspection import firefox
from tests.inspection.models import net_graph
from tests.inspection.pages import settle

_OFFLINE = ["gpu", "quic", "background-networking", "component-update", "sync"]


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def program():
    return hy.compile(net_graph())


@pytest.fixture(scope="session")
def gpu():
    if not hy.gpu.is_available():
        missing("there is no GPU adapter; on Debian, mesa-vulkan-drivers has a software one")
    return "gpu"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other modules' tests need
def browser():
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium")) is None:
        missing("there is no chromium on PATH")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = ["--no-first-run", *(f"--disable-{name}" for name in _OFFLINE)]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags, chromium_sandbox=not as_root)


@pytest.fixture
def open_page(browser):
    """Opens a report. A script error, a refused resource or any request but for the file itself fails the test."""
    context, problems = browser.new_context(viewport={"width": 1280, "height": 720}, offline=True), []
    context.set_default_timeout(180_000)  # a busy machine is no fault of the page

    def opened(path, address=""):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(f"{path.as_uri()}#{address}")
        settle(page)
        return page

    yield opened
    context.close()
    assert not problems


@pytest.fixture(scope="module")
def firefox_tab(tmp_path_factory):
    if (path := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        missing("there is no firefox on PATH")
    with firefox.running(path, tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


@pytest.fixture
def open_in_firefox(firefox_tab):
    """As `open_page`, but each report takes the place of the one before."""

    def opened(path, address=""):
        firefox_tab.goto("about:blank")
        firefox_tab.goto(f"{path.as_uri()}#{address}")
        settle(firefox_tab)
        return firefox_tab

    firefox_tab.problems.clear()
    yield opened
    assert not firefox_tab.problems
