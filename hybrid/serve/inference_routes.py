"""The routes of the Open Inference Protocol, with Triton's extensions."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import hybrid
from hybrid.serve import protocol, tensors
from hybrid.serve.inference import ServedProgram
from hybrid.serve.limits import Limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.refusals import Refusal
from hybrid.serve.text_inference import ServedTextModel

_EXTENSIONS = ("binary_tensor_data", "model_configuration", "statistics")


class InferenceRoutes:
    """Inference is a plain ASGI call, since it must last until the reply is sent. Text models only report readiness."""

    def __init__(
        self,
        models: Mapping[str, ServedProgram],
        text_models: Mapping[str, ServedTextModel],
        authorize: Callable[[Request], None],
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._models, self._text_models, self._authorize = models, text_models, authorize
        self._limits, self._metrics = limits, metrics

    def routes(self) -> list[Route]:
        routes = [] if "stats" in {*self._models, *self._text_models} else [Route("/v2/models/stats", self._statistics)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes.append(Route(f"{model}/infer", self, methods=["POST"]))
            routes += [Route(model, self._model_metadata), Route(f"{model}/ready", self._model_ready)]
            routes += [Route(f"{model}/config", self._configuration), Route(f"{model}/stats", self._statistics)]
        routes += [Route("/v2/health/live", self._live), Route("/v2/health/ready", self._ready)]
        return [*routes, Route("/v2", self._metadata), Route("/v2/", self._metadata)]

    def _name(self, request: Request) -> str:
        self._authorize(request)
        if (version := request.path_params.get("version", protocol.MODEL_VERSION)) != protocol.MODEL_VERSION:
            raise Refusal(f"a model's only version is {protocol.MODEL_VERSION}, got {reprlib.repr(version)}", 404)
        return str(request.path_params["name"])

    def _model(self, request: Request) -> ServedProgram:
        if (name := self._name(request)) in self._text_models:
            raise Refusal(f"{name!r} is a text model, which the routes under /v1 serve", 404)
        if name not in self._models:
            raise Refusal(f"there is no model {reprlib.repr(name)}; the models are {list(self._models)}", 404)
        return self._models[name]

    async def _metadata(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse({"name": "hybrid", "version": hybrid.__version__, "extensions": _EXTENSIONS})

    async def _model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(
            {
                "name": model.name,
                "versions": [protocol.MODEL_VERSION],
                "platform": "hybrid",
                "inputs": list(map(tensors.described, model.program.inputs)),
                "outputs": list(map(tensors.described, model.program.outputs)),
            }
        )

    async def _configuration(self, request: Request) -> Response:
        """To Triton's clients, a batch size of 0 says that `dims` is the whole shape."""
        model, idle = self._model(request), self._limits.max_idle_seconds * 1_000_000
        return JSONResponse(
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

    async def _statistics(self, request: Request) -> Response:
        self._authorize(request)
        models = [self._model(request)] if "name" in request.path_params else self._models.values()
        entries = [{"name": x.name, "version": protocol.MODEL_VERSION, **x.statistics.report()} for x in models]
        return JSONResponse({"model_stats": entries})

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        models: list[ServedProgram | ServedTextModel] = [*self._models.values(), *self._text_models.values()]
        return _readiness(next(filter(None, (model.fault() for model in models)), None))

    async def _model_ready(self, request: Request) -> Response:
        model = self._text_models.get(self._name(request)) or self._model(request)
        return _readiness(model.fault(), name=model.name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            model = self._model(request)
        except Refusal as refusal:
            name = request.path_params["name"]
            self._metrics.requests.labels(name if name in self._models else "", refusal.status).inc()
            raise
        await model.serve(request, send)


def _readiness(fault: str | None, **more: str) -> Response:
    if fault:
        return JSONResponse({**more, "ready": False, "error": fault}, 503)
    return JSONResponse({**more, "ready": True})
