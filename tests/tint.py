"""Tint, the WGSL compiler of Chromium, which is stricter than wgpu's own."""

import os
import shutil
from contextlib import contextmanager

from tests.inspection.conftest import missing

_BATCH = 500
_FLAGS = [
    "--no-first-run",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    *(f"--disable-{name}" for name in ("quic", "background-networking", "component-update", "sync")),
]
_ERRORS_OF = """async (sources) => {
    window.device ??= await (await navigator.gpu.requestAdapter()).requestDevice();
    const errors = [];
    for (const code of sources) {
        device.pushErrorScope("validation");
        const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
        const refusal = await device.popErrorScope();
        const first = messages.find((message) => message.type === "error");
        if (first) errors.push(`${first.message}: ${code.split("\\n")[first.lineNum - 1]}`);
        else if (refusal) errors.push(refusal.message);
    }
    return errors;
}"""


@contextmanager
def tint(folder):
    """Gives a function that gives Tint's first error for each shader that it refuses."""
    from playwright.sync_api import sync_playwright

    if (path := shutil.which("chromium")) is None:
        missing("there is no chromium on PATH")
    (blank := folder / "blank.html").write_text("")  # WebGPU is hidden from about:blank
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0

    def errors_of(sources):
        sources = sorted(sources)
        batches = (sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH))
        return sorted({error for batch in batches for error in page.evaluate(_ERRORS_OF, batch)})

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=_FLAGS, env=environment, chromium_sandbox=not as_root
        )
        page = browser.new_context(offline=True).new_page()
        page.goto(blank.as_uri())
        yield errors_of
