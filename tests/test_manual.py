"""The manual's code runs, and prints what its pages show."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual

ROOT = Path(__file__).parent.parent
TUTORIALS = ["training", "importing", "text", "serving", "export", "inspection"]


@pytest.fixture
def reader(tmp_path):
    """Follows a page in a new process and an empty folder, with the commands that an installation gives."""
    commands, folder = tmp_path / "bin", tmp_path / "work"
    commands.mkdir()
    folder.mkdir()
    for name, arguments in {"python": "", "hybrid": "-m hybrid"}.items():
        (commands / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (commands / name).chmod(0o755)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PATH": f"{commands}{os.pathsep}{os.environ['PATH']}"}

    def follow(page, section):
        command = [sys.executable, "-P", manual.__file__, ROOT / page, section]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return follow


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS)
def test_tutorial(reader, page):
    reader(f"docs/{page}.md", "Tutorial")


@pytest.mark.slow
def test_the_readme(reader):
    reader("README.md", "Ways in and out")


@pytest.mark.parametrize("page", ["training", "compiling", "state", "control-flow"])
def test_a_whole_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.follow(ROOT / "docs" / f"{page}.md")


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```python\nprint(12)\n```\n```text\n1\n```\n", AssertionError),
        ("```sh\necho one two\n```\n```text\none ... three\n```\n", AssertionError),
        ("```sh\nfalse | cat\ntrue\n```\n", subprocess.CalledProcessError),
        ("```sh\nfalse &\n```\n", AssertionError),
        ("```py\nimport hybrid\n```\n", AssertionError),
        ("No code.\n", AssertionError),
    ],
)
def test_a_wrong_page_fails(page, error, tmp_path):
    (tmp_path / "page.md").write_text(page)
    with pytest.raises(error):
        manual.follow(tmp_path / "page.md")
