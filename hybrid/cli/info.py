"""Show this machine's CPU target, threads, GPU adapters and cache."""

from __future__ import annotations

import argparse

import hybrid
from hybrid.cli.terminal import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(options: argparse.Namespace) -> None:
    from hybrid.runtime.cpu.cache import cache_folder, entries

    isas, threads = hybrid.cpu.supported_isas(), hybrid.cpu.default_threads()
    found = entries()
    kernels, models = (sum(path.suffix == suffix for path, _ in found) for suffix in (".o", ".model"))
    size = sum(status.st_size for _, status in found)
    adapters = hybrid.gpu.adapters()
    result = {
        "version": hybrid.__version__,
        "cpu": {"isa": isas[0], "supported_isas": isas, "threads": threads},
        "adapters": [{key: getattr(each, key) for key in ("name", "kind", "backend", "driver")} for each in adapters],
        "cache": {"folder": str(cache_folder()), "kernels": kernels, "models": models, "bytes": size},
    }
    rows = [
        ("version", hybrid.__version__),
        ("CPU target", f"{isas[0]} (it can run {', '.join(isas)})"),
        ("threads", threads),
        *([("GPU adapter", f"{x.name} ({x.kind}, {x.backend})") for x in adapters] or [("GPU adapter", "none")]),
        ("cache", f"{cache_folder()} ({kernels} kernels, {models} models, {size / 1e6:.1f} MB)"),
    ]
    report(options, result, rows)
