"""Commands that run other platforms' programs on Linux: Windows' under Wine, and AArch64's under QEMU."""

import os
import shutil
import tempfile
from functools import cache

from tests.inspection.conftest import missing

# No .NET, browser, desktop menu or debugger window. A program's own C runtime comes before Wine's, which has gaps.
_WINE_LIBRARIES = "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b"


def found(program, package):
    if (path := shutil.which(program)) is None:
        missing(f"there is no {program} on PATH; on Debian, install {package}")
    return path


@cache
def _scratch():
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def wine():
    """What to put before an x86-64 `.exe`. Wine takes seconds to set up a new folder, so WINEPREFIX may name one."""
    prefix = os.environ.get("WINEPREFIX") or _scratch().name
    settings = [f"WINEPREFIX={prefix}", "WINEDEBUG=-all", f"WINEDLLOVERRIDES={_WINE_LIBRARIES}"]
    return ["env", *settings, found("wine", "wine and wine64")]


def qemu(cpu="neoverse-n1", sysroot=None):
    """What to put before an AArch64 Linux program. Unless that is linked statically, `sysroot` has its C library."""
    return [found("qemu-aarch64", "qemu-user"), "-cpu", cpu, *(["-L", str(sysroot)] if sysroot else [])]
