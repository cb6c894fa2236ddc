"""The package as a whole: its layers, what importing it loads, and its installation."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["ir", "codegen", "runtime", "hybrid"]


def run(*command, cwd, **environment):
    environment = {**os.environ, "PYTHONPATH": "", **environment}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert {".".join(("hybrid", *folder.parts)).replace("hybrid.hybrid", "hybrid") for folder in folders} <= set(listed)


def test_importing_loads_no_heavy_dependency():
    loaded = run(sys.executable, "-c", "import sys, hybrid; hybrid.Tensor; print(*sys.modules)", cwd=ROOT).split()
    assert "hybrid.ir.graph.nodes" in loaded
    assert {"llvmlite", "wgpu", "onnx", "ml_dtypes", "networkx", "torch"}.isdisjoint(loaded)


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8"))
    ]
    assert len(links) > len(pages)
    assert [link for link in links if not link.exists()] == []


def check_quickstart(python, cwd, **environment):
    start = time.perf_counter()
    output = run(python, "quickstart.py", cwd=cwd, **environment)
    assert time.perf_counter() - start < 30
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) >= 95
    assert re.search(r"\d kernels for .*Latency of one image: eager .* compiled", output, re.DOTALL)


def test_quickstart():
    check_quickstart(sys.executable, ROOT / "examples", PYTHONPATH=str(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_an_installation_works_inside_and_outside_the_checkout(how, tmp_path):
    checkout, work = tmp_path / "checkout", tmp_path / "work"
    run("git", "clone", "--quiet", ROOT, checkout, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    paths = sysconfig.get_paths("venv", {"base": tmp_path / "venv", "platbase": tmp_path / "venv"})
    python, site = Path(paths["scripts"], "python"), Path(paths["purelib"])
    pip = [sys.executable, "-m", "pip", "--python", python]
    if how == "wheel":
        run(*pip, "wheel", "--no-deps", checkout, cwd=tmp_path)
    source = {"wheel": list(tmp_path.glob("*.whl")), "git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}
    run(*pip, "install", "--no-deps", *source[how], cwd=tmp_path)
    if how != "editable":
        assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["hybrid"]
    for path in Path(sysconfig.get_path("purelib")).iterdir():  # borrowed, to save downloading them again
        if "hybrid" not in path.name and not (site / path.name).exists():
            (site / path.name).symlink_to(path)

    work.mkdir()
    shutil.copy(checkout / "examples" / "quickstart.py", work)
    for name in LAYERS[:-1]:
        (work / f"{name}.py").write_text("raise SystemExit('the user module was imported')")
    check_quickstart(python, work)
    probe = "import hybrid as hy; print(hy.compile(hy.neg, [1.0])([2.0])[0], hy.__file__)"
    assert str(checkout if how == "editable" else site) in run(python, "-c", probe, cwd=work)
    assert run(python, "-c", probe, cwd=checkout).startswith(f"-2.0 {checkout}")
    if how != "editable":
        path = os.pathsep.join([paths["scripts"], os.environ["PATH"]])
        run(python, "-P", ROOT / "tests" / "manual.py", checkout / "README.md", "Ways in and out", cwd=work, PATH=path)
