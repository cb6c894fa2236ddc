"""The manual's code runs, and prints what its pages show."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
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


def lines_matching(pattern, but):
    """In the prose of the manual's pages."""
    pages = [page for page in sorted((ROOT / "docs").glob("*.md")) if page.stem not in but]
    prose = {page.name: re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL) for page in pages}
    return [f"{name}: {line}" for name, text in prose.items() for line in text.splitlines() if re.search(pattern, line)]


def test_figures_stand_on_one_page():
    figure = r"\d\.\d+\N{MULTIPLICATION SIGN}|\d times (as fast|faster)|\| [\d.,]+ [mµ]s \||^#+ Speed"
    assert lines_matching(figure, but=[]) and lines_matching(figure, but=["performance"]) == []


def test_limits_and_errors_stand_on_one_page():
    table = r"^\| (Limit|Error) \||^\| [^|]* \| Error \|$|^#+ (Limits|Errors)\b"
    assert lines_matching(table, but=[]) and lines_matching(table, but=["limits"]) == []


def test_a_newcomer_meets_no_private_words_and_no_diary():
    private = (
        r"\b([Aa]nchors?|arena|(each|every|per|loop's|[Ll]oop|of|hundred|\d) turns?|turn to turn|turn in registers)\b"
    )
    assert lines_matching(private, but=[]) == []
    assert lines_matching(r"earlier revision|used to be|formerly", but=[]) == []


def test_the_readme_names_the_distribution_and_has_one_chart():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert f"`{tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['name']}`" in readme
    assert re.findall(r"!\[.*?\]\((.*?)\)", readme) == ["docs/images/speed.png"]
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in readme] == ["index.md"]
