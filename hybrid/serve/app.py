"""The ASGI app: routes, the token and the form of errors."""

from __future__ import annotations

import hmac
import re
import reprlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import orjson
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import hybrid
from hybrid.compiler.program import Program, without_nests
from hybrid.ir.base.errors import ArgumentError
from hybrid.serve import protocol, tensors
from hybrid.serve.budget import Budget
from hybrid.serve.inference import Model
from hybrid.serve.limits import BODIES_IN_MEMORY, Limits, Refusal, as_limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.openai_replies import error_body
from hybrid.serve.openai_routes import OpenAiRoutes
from hybrid.serve.text_inference import TextModel

if TYPE_CHECKING:
    from hybrid import text

_EXTENSIONS = ("binary_tensor_data", "model_configuration", "statistics")
_EXTRA_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def create_app(
    models: Mapping[str, Program | text.Model], *, token: str | None = None, limits: Limits | None = None
) -> Starlette:
    """An app that serves each program or text model under its name. Run it with any ASGI server, or mount it.

    With a `token`, every route but the two health checks needs the header `Authorization: Bearer <token>`.
    The app's `state.unbatched` maps each model whose requests are not joined into batches to the reason.
    """
    if not isinstance(models, Mapping) or not models or not all(map(_is_model, models.values())):
        raise ArgumentError(
            "models: expected a mapping from names to programs or text models, as in {'digits': program}"
        )
    for name, served in models.items():
        is_path = isinstance(name, str) and name.isprintable() and all(part.strip(".") for part in name.split("/"))
        if not is_path or ("/" in name and isinstance(served, Program)):  # a text model may have a repository's name
            raise ArgumentError(f"a model's name must fit into one part of a URL's path, got {name!r}")
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise ArgumentError("token: expected one or more ASCII characters without spaces")
    server = _Server(models, token, as_limits(limits))
    routes = [Route("/v2/models/stats", server.statistics)] if "stats" not in models else []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(f"{model}/infer", server, methods=["POST"]))
        routes += [Route(model, server.model_metadata), Route(f"{model}/ready", server.model_ready)]
        routes += [Route(f"{model}/config", server.configuration), Route(f"{model}/stats", server.statistics)]
    routes += [Route("/v2/health/live", server.live), Route("/v2/health/ready", server.ready)]
    routes += [Route("/v2", server.metadata), Route("/v2/", server.metadata), Route("/metrics", server.show_metrics)]
    routes += server.openai.routes()
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error))
    app.router.redirect_slashes = False
    app.state.unbatched = {name: x.batcher.objection for name, x in server.models.items() if x.batcher.objection}
    return app


def _is_model(model: object) -> bool:
    """Whoever has a text model has imported its class, which needs an extra."""
    return isinstance(model, (Program, getattr(sys.modules.get("hybrid.text.model"), "Model", Program)))


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def _readiness(fault: str | None, **more: str) -> Response:
    return _json({**more, "ready": False, "error": fault}, 503) if fault else _json({**more, "ready": True})


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal, headers = Refusal(error.detail, error.status_code), error.headers
    else:
        refusal = error if isinstance(error, Refusal) else Refusal("the server failed; its log has the cause", 500)
        headers = _EXTRA_HEADERS.get(refusal.status)
    is_openai = request.scope["path"].removeprefix(request.scope.get("root_path", "")).startswith("/v1/")
    return _json(error_body(refusal) if is_openai else {"error": str(refusal)}, refusal.status, headers)


class _Server:
    """The endpoints. Inference is a plain ASGI call, since it must last until the reply is sent."""

    def __init__(self, models: Mapping[str, Program | text.Model], token: str | None, limits: Limits) -> None:
        self.token, self.metrics, budget = token, Metrics(), Budget(BODIES_IN_MEMORY * limits.max_body_bytes)
        self.limits = limits
        self.models: dict[str, Model] = {}
        self.text_models: dict[str, TextModel] = {}
        for name, model in models.items():
            if isinstance(model, Program):
                self.models[name] = Model(name, without_nests(model), limits, budget, self.metrics)
            else:
                self.text_models[name] = TextModel(name, model, limits, self.metrics)
        self.openai = OpenAiRoutes(self.text_models, self._authorize, limits, budget, self.metrics)

    def _authorize(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.token.encode())):
                message = "expected the header Authorization: Bearer, with the server's token"
                raise Refusal(message, 401, code="invalid_api_key")

    def _model(self, request: Request) -> Model:
        self._authorize(request)
        name, version = request.path_params["name"], request.path_params.get("version", protocol.MODEL_VERSION)
        if name in self.text_models:
            raise Refusal(f"{name!r} is a text model, which the routes under /v1 serve", 404)
        if name not in self.models:
            raise Refusal(f"there is no model {reprlib.repr(name)}; the models are {list(self.models)}", 404)
        if version != protocol.MODEL_VERSION:
            raise Refusal(f"the model's only version is {protocol.MODEL_VERSION}, got {reprlib.repr(version)}", 404)
        return self.models[name]

    async def metadata(self, request: Request) -> Response:
        self._authorize(request)
        return _json({"name": "hybrid", "version": hybrid.__version__, "extensions": _EXTENSIONS})

    async def show_metrics(self, request: Request) -> Response:
        self._authorize(request)
        encode, content_type = prometheus_client.exposition.choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self.metrics.registry), headers={"content-type": content_type})

    async def model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return _json(
            {
                "name": model.name,
                "versions": [protocol.MODEL_VERSION],
                "platform": "hybrid",
                "inputs": list(map(tensors.described, model.program.inputs)),
                "outputs": list(map(tensors.described, model.program.outputs)),
            }
        )

    async def configuration(self, request: Request) -> Response:
        """To Triton's clients, a batch size of 0 says that `dims` is the whole shape."""
        model, idle = self._model(request), self.limits.max_idle_seconds * 1_000_000
        return _json(
            {
                "name": model.name,
                "platform": "hybrid",
                "backend": "hybrid",
                "max_batch_size": 0,
                "input": list(map(tensors.configured, model.program.inputs)),
                "output": list(map(tensors.configured, model.program.outputs)),
                **({"sequence_batching": {"max_sequence_idle_microseconds": idle}} if model.program.state else {}),
            }
        )

    async def statistics(self, request: Request) -> Response:
        self._authorize(request)
        models = [self._model(request)] if "name" in request.path_params else self.models.values()
        entries = [{"name": x.name, "version": protocol.MODEL_VERSION, **x.statistics.report()} for x in models]
        return _json({"model_stats": entries})

    async def live(self, request: Request) -> Response:
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        models: list[Model | TextModel] = [*self.models.values(), *self.text_models.values()]
        return _readiness(next(filter(None, (model.fault() for model in models)), None))

    async def model_ready(self, request: Request) -> Response:
        self._authorize(request)
        model = self.text_models.get(request.path_params["name"]) or self._model(request)
        return _readiness(model.fault(), name=model.name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            model = self._model(request)
        except Refusal as refusal:
            name = request.path_params["name"]
            self.metrics.requests.labels(name if name in self.models else "", refusal.status).inc()
            raise
        await model.serve(request, send)
