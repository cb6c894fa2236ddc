"""The peer of `benchmarks.serving`: a plain Starlette endpoint around ONNX Runtime.

    python -m benchmarks.plain_server MODEL.onnx THREADS inline|shared|single

It has the same HTTP parser, event loop, JSON library and messages as `hybrid serve`, and checks nothing.
`inline` runs the model on the event loop with all threads; `shared` does so on worker threads; `single`
runs as many requests at once as there are threads, on one thread each.
"""

from __future__ import annotations

import asyncio
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

MODES = ("inline", "shared", "single")
_JSON_LENGTH = "inference-header-content-length"


def main(model: str, threads: int, mode: str) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1 if mode == "single" else threads
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    workers = ThreadPoolExecutor(threads if mode == "single" else 1)

    async def infer(request: Request) -> Response:
        body = await request.body()
        offset = int(request.headers.get(_JSON_LENGTH, len(body)))
        message, feed = orjson.loads(body[:offset]), {}
        for entry in message["inputs"]:
            if "data" in entry:
                values = np.array(entry["data"], np.int64)
            else:
                values = np.frombuffer(body, np.int64, entry["parameters"]["binary_data_size"] // 8, offset)
                offset += values.nbytes
            feed[entry["name"]] = values.reshape(entry["shape"])
        if mode == "inline":
            (result,) = session.run(None, feed)
        else:
            (result,) = await asyncio.get_running_loop().run_in_executor(workers, session.run, None, feed)
        output = {"name": "output", "datatype": "FP32", "shape": result.shape}
        if _JSON_LENGTH not in request.headers:
            reply = {"outputs": [{**output, "data": result.ravel()}]}
            return Response(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")
        text = orjson.dumps({"outputs": [{**output, "parameters": {"binary_data_size": result.nbytes}}]})
        return Response(text + result.tobytes(), headers={_JSON_LENGTH: str(len(text))})

    app = Starlette(routes=[Route("/v2/models/{name}/infer", infer, methods=["POST"])])
    listener = socket.create_server(("127.0.0.1", 0))
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning")).run([listener])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
