"""The ASGI app: routes, the token, admission and the form of errors."""

from __future__ import annotations

import hmac
import re
import reprlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import orjson
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import hybrid
from hybrid.ir.errors import ArgumentError, OutOfRangeError, ShapeError
from hybrid.runtime.program import Program
from hybrid.serve import protocol, tensors
from hybrid.serve.batching import Batcher
from hybrid.serve.bodies import Bodies, header_count
from hybrid.serve.limits import Limits, Refusal, as_limits
from hybrid.serve.metrics import Metrics

_Endpoint = Callable[[Request], Awaitable[Response]]

_EXTRA_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def create_app(models: Mapping[str, Program], *, token: str | None = None, limits: Limits | None = None) -> Starlette:
    """An app that serves each program under its name. Run it with any ASGI server, or mount it in your own app.

    With a `token`, every route but the two health checks needs the header `Authorization: Bearer <token>`.
    The app's `state.unbatched` maps each model whose requests are not joined into batches to the reason.
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(x, Program) for x in models.values()):
        raise ArgumentError("models: expected a mapping from names to programs, as in {'digits': program}")
    for name in models:
        if not (isinstance(name, str) and name.isprintable() and name.strip(".") and "/" not in name):
            raise ArgumentError(f"a model's name must fit into one part of a URL's path, got {name!r}")
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise ArgumentError("token: expected one or more ASCII characters without spaces")
    server = _Server(models, token, as_limits(limits))
    routes = []
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(f"{model}/infer", server.infer, methods=["POST"]))
        routes += [Route(model, server.model_metadata), Route(f"{model}/ready", server.model_ready)]
    routes += [Route(f"/v2/health/{check}", _healthy(check)) for check in ("live", "ready")]
    routes += [Route("/v2", server.metadata), Route("/metrics", server.show_metrics)]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error))
    app.router.redirect_slashes = False
    app.state.unbatched = {name: x.batcher.objection for name, x in server.models.items() if x.batcher.objection}
    return app


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def _healthy(check: str) -> _Endpoint:
    async def answer(request: Request) -> Response:
        return _json({check: True})

    return answer


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return _json({"error": str(error)}, error.status, _EXTRA_HEADERS.get(error.status))
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    return _json({"error": "the server failed; its log has the cause"}, 500)


class _Model:
    def __init__(self, name: str, program: Program, limits: Limits, metrics: Metrics) -> None:
        self.name, self.program, self.in_flight = name, program, 0
        self.batcher = Batcher(program, limits, metrics.batches.labels(name).observe)
        self.seconds = metrics.seconds.labels(name)
        metrics.in_flight.labels(name).set_function(lambda: self.in_flight)


class _Server:
    def __init__(self, models: Mapping[str, Program], token: str | None, limits: Limits) -> None:
        self.token, self.limits = token, limits
        self.metrics, self.bodies = Metrics(), Bodies(limits.max_body_bytes)
        self.models = {name: _Model(name, program, limits, self.metrics) for name, program in models.items()}

    def _authorize(self, request: Request) -> None:
        if self.token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.token.encode())):
                raise Refusal("expected the header Authorization: Bearer, with the server's token", 401)

    def _model(self, request: Request) -> _Model:
        self._authorize(request)
        name, version = request.path_params["name"], request.path_params.get("version", protocol.MODEL_VERSION)
        if name not in self.models:
            raise Refusal(f"there is no model {reprlib.repr(name)}; the models are {list(self.models)}", 404)
        if version != protocol.MODEL_VERSION:
            raise Refusal(f"the model's only version is {protocol.MODEL_VERSION}, got {reprlib.repr(version)}", 404)
        return self.models[name]

    async def metadata(self, request: Request) -> Response:
        self._authorize(request)
        return _json({"name": "hybrid", "version": hybrid.__version__, "extensions": ["binary_tensor_data"]})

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

    async def model_ready(self, request: Request) -> Response:
        return _json({"name": self._model(request).name, "ready": True})

    async def infer(self, request: Request) -> Response:
        name, status, start = request.path_params["name"], 500, time.perf_counter()
        try:
            model = self._model(request)
            response = await self._admitted(model, request)
            model.seconds.observe(time.perf_counter() - start)
            status = 200
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self.metrics.requests.labels(name if name in self.models else "", status).inc()

    async def _admitted(self, model: _Model, request: Request) -> Response:
        if model.in_flight >= self.limits.max_queue:
            raise Refusal(f"the model already has {model.in_flight} requests; try again later", 503)
        model.in_flight += 1
        try:
            json_length = header_count(request, protocol.JSON_LENGTH_HEADER)
            async with self.bodies.read(request) as body:
                inference = protocol.parse_request(model.program, body, json_length, self.limits.max_body_bytes)
                results = await model.batcher.run(inference.inputs)
        except (ShapeError, OutOfRangeError) as error:
            raise Refusal(re.sub(r" \(at .*\)", "", str(error))) from None  # the server's source paths stay private
        finally:
            model.in_flight -= 1
        content, json_length = protocol.format_reply(model.name, model.program, inference, results)
        if json_length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {protocol.JSON_LENGTH_HEADER: str(json_length)}, "application/octet-stream")
