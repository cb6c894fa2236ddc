"""OpenAI's routes. A request names its model in its body, so that is read before the model's own limits apply."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from hybrid.serve.bodies import read_body
from hybrid.serve.budget import Budget, Share
from hybrid.serve.json_text import PIECE_BYTES
from hybrid.serve.limits import MAX_TEXT_BODY_BYTES, Limits
from hybrid.serve.metrics import Metrics
from hybrid.serve.openai_requests import parsed_body
from hybrid.serve.refusals import Refusal
from hybrid.serve.text_inference import ServedTextModel


class OpenAiRoutes:
    def __init__(
        self,
        models: Mapping[str, ServedTextModel],
        authorize: Callable[[Request], None],
        limits: Limits,
        budget: Budget,
        metrics: Metrics,
    ) -> None:
        self._models, self._authorize, self._budget, self._metrics = models, authorize, budget, metrics
        self._max_body_bytes = min(limits.max_body_bytes, MAX_TEXT_BODY_BYTES)
        self._arriving, self._max_arriving = 0, limits.max_queue * max(len(models), 1)

    def routes(self) -> list[Route]:
        completions = [Route(path, self, methods=["POST"]) for path in ("/v1/chat/completions", "/v1/completions")]
        return [*completions, Route("/v1/models", self._list), Route("/v1/models/{name:path}", self._retrieve)]

    def _model(self, name: str) -> ServedTextModel:
        if name not in self._models:
            message = f"there is no text model {reprlib.repr(name)}; the text models are {list(self._models)}"
            raise Refusal(message, 404, param="model", code="model_not_found")
        return self._models[name]

    async def _list(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse({"object": "list", "data": list(map(_described, self._models.values()))})

    async def _retrieve(self, request: Request) -> Response:
        self._authorize(request)
        return JSONResponse(_described(self._model(request.path_params["name"])))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._budget.share() as share:
            try:
                request = await self._read(Request(scope, receive), share)
                model = self._model(request["model"])
            except Refusal as refusal:
                self._metrics.requests.labels("", refusal.status).inc()
                raise
            await model.serve(request, scope["path"].endswith("/v1/chat/completions"), share, receive, send)

    async def _read(self, request: Request, share: Share) -> dict[str, Any]:
        self._authorize(request)
        if self._arriving >= self._max_arriving:
            raise Refusal(f"{self._arriving} requests are already arriving; try again later", 503)
        self._arriving += 1
        try:
            body = await read_body(request, self._max_body_bytes, share)
            return parsed_body(body) if len(body) <= PIECE_BYTES else await asyncio.to_thread(parsed_body, body)
        finally:
            self._arriving -= 1


def _described(model: ServedTextModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "hybrid"}
