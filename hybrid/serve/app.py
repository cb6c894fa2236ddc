"""The ASGI app: its models, the token and the form of errors."""

from __future__ import annotations

import hmac
import re
from collections.abc import Mapping
from functools import partial

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from hybrid.compiler.program import Program, without_nests
from hybrid.ir.base.errors import ArgumentError
from hybrid.serve.budget import Budget
from hybrid.serve.inference import ServedProgram
from hybrid.serve.inference_routes import InferenceRoutes
from hybrid.serve.limits import BODIES_IN_MEMORY, Limits, as_limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.openai_replies import error_body
from hybrid.serve.openai_routes import OpenAiRoutes
from hybrid.serve.refusals import Refusal, server_failed
from hybrid.serve.text_inference import ServedTextModel
from hybrid.text.model import Model

_EXTRA_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def create_app(
    models: Mapping[str, Program | Model], *, token: str | None = None, limits: Limits | None = None
) -> Starlette:
    """An app that serves each program or text model under its name. Run it with any ASGI server, or mount it.

    With a `token`, every route but the two health checks needs the header `Authorization: Bearer <token>`.
    The app's `state.unbatched` maps each model whose requests are not joined into batches to the reason.

    >>> from hybrid.serve import create_app
    >>> program = hy.compile(nn.Linear(4, 2), hy.ones(1, 4), dynamic=[{0: "batch"}])
    >>> create_app({"small": program}).state.unbatched
    {}
    """
    _check_models(models)
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise ArgumentError("token: expected one or more ASCII characters without spaces")
    limits, metrics, authorize = as_limits(limits), Metrics(), partial(_authorize, token)
    budget = Budget(BODIES_IN_MEMORY * limits.max_body_bytes)
    programs: dict[str, ServedProgram] = {}
    text_models: dict[str, ServedTextModel] = {}
    for name, model in models.items():
        if isinstance(model, Program):
            programs[name] = ServedProgram(name, without_nests(model), limits, budget, metrics)
        else:
            text_models[name] = ServedTextModel(name, model, limits, metrics)

    async def show_metrics(request: Request) -> Response:
        authorize(request)
        encode, content_type = prometheus_client.exposition.choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"content-type": content_type})

    routes = [
        *InferenceRoutes(programs, text_models, authorize, limits, metrics).routes(),
        *OpenAiRoutes(text_models, authorize, limits, budget, metrics).routes(),
        Route("/metrics", show_metrics),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error))
    app.router.redirect_slashes = False
    app.state.unbatched = {name: x.batcher.objection for name, x in programs.items() if x.batcher.objection}
    return app


def _check_models(models: Mapping[str, Program | Model]) -> None:
    given = models.values() if isinstance(models, Mapping) else ()
    if not given or not all(isinstance(each, Program | Model) for each in given):
        raise ArgumentError(
            "models: expected a mapping from names to programs or text models, as in {'digits': program}"
        )
    for name, served in models.items():
        is_path = isinstance(name, str) and name.isprintable() and all(part.strip(".") for part in name.split("/"))
        if not is_path or ("/" in name and isinstance(served, Program)):  # a text model may have a repository's name
            raise ArgumentError(f"a model's name must fit into one part of a URL's path, got {name!r}")


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal, headers = Refusal(error.detail, error.status_code), error.headers
    else:
        refusal = error if isinstance(error, Refusal) else server_failed()
        headers = _EXTRA_HEADERS.get(refusal.status)
    is_openai = request.scope["path"].removeprefix(request.scope.get("root_path", "")).startswith("/v1/")
    return JSONResponse(error_body(refusal) if is_openai else {"error": str(refusal)}, refusal.status, headers)


def _authorize(token: str | None, request: Request) -> None:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())):
            message = "expected the header Authorization: Bearer, with the server's token"
            raise Refusal(message, 401, code="invalid_api_key")
