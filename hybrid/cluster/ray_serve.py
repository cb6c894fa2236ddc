"""The inference server as a Ray Serve application, with replicas."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ray import serve
from starlette.applications import Starlette

from hybrid import text
from hybrid.compiler.program import Program
from hybrid.ir.base.errors import ArgumentError, UnsupportedError
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.model_files import by_name, is_repository, is_text_model, load_program
from hybrid.serve import Limits, create_app
from hybrid.serve.limits import as_limits

__all__ = ["application"]


def application(
    paths: Sequence[str | os.PathLike[str]] | Mapping[str, str | os.PathLike[str]],
    *,
    replicas: int = 2,
    threads: int = 1,
    trust: bool = False,
    token: str | None = None,
    limits: Limits | None = None,
    context: int | None = None,
    quantize: str | None = None,
) -> serve.Application:
    """The inference server for these model files, as an application for `ray.serve.run`.

    Each replica reserves `threads` cores and loads the files, so every node needs them.
    The files are .hyb, .onnx, .pt2, or what `hybrid.text.load` takes, with its `context` and `quantize`.
    Each model is named by its file's stem, or by its key in a mapping.
    """
    if isinstance(paths, str | os.PathLike) or not paths:
        raise ArgumentError(f"paths: expected a list of model files, got {paths!r}")
    if not all(type(count) is int and count > 0 for count in (replicas, threads)):
        raise ArgumentError(f"expected replicas and threads above 0, got {replicas!r} and {threads!r}")
    models = paths.items() if isinstance(paths, Mapping) else [(None, path) for path in paths]
    named, chosen = by_name((name, Path(path)) for name, path in models), as_limits(limits)
    files = {name: path if is_repository(path) else path.absolute() for name, path in named.items()}
    if (context, quantize) != (None, None) and not any(map(is_text_model, files.values())):
        raise ArgumentError("context and quantize apply only to text models")

    def load(path: Path) -> Program | text.Model:
        if is_text_model(path):
            return text.load(path.as_posix(), threads=threads, context=context, quantize=quantize)
        return load_program(path, device="cpu", threads=threads, trust=trust)

    def build() -> Starlette:
        loaded = {name: load(path) for name, path in files.items()}
        for name, model in loaded.items():
            if replicas > 1 and isinstance(model, Program) and any(each != RANDOM_KEY for each in model.state):
                raise UnsupportedError(
                    f"the model {name!r} keeps state, which stays in one replica while Ray sends a sequence's "
                    "requests to any; serve it with replicas=1"
                )
        return create_app(loaded, token=token, limits=chosen)

    # Ray's default hands a replica five requests at a time, which would leave little to batch.
    deployment = serve.deployment(
        name="hybrid",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads},
        max_ongoing_requests=2 * chosen.max_queue * len(files),  # past `max_queue`, so that the app refuses overload
        max_queued_requests=chosen.max_queue,
    )
    return deployment(serve.ingress(build)()).bind()
