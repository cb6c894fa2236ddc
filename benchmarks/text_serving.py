"""Tokens a second from `hybrid serve`, in all, for one client and for eight: python -m benchmarks.text_serving FILE

Each client streams greedy completions of prompts of its own, one after another. The time includes the prompts.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import time
from collections.abc import Iterator

import orjson
import uvloop

from benchmarks import load
from benchmarks.tables import header, row

TOPICS = ("the sea", "a clock", "two cities", "the first bicycle", "a garden", "winter", "an old map", "bread")


async def streamed(port: int, prompt: str, tokens: int) -> int:
    """How many tokens came. It reads plain bytes, since a real client would take the server's cores."""
    fields = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    body = orjson.dumps({**fields, "stream_options": {"include_usage": True}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(body) + body)
    reply = await reader.read()
    writer.close()
    events = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: ")]
    if events[-1:] != [b"[DONE]"]:
        raise RuntimeError(f"the request failed: {reply[-300:]!r}")
    return int(orjson.loads(events[-2])["usage"]["completion_tokens"])


async def rate(port: int, clients: int, tokens: int, prompts: Iterator[str]) -> float:
    async def client() -> None:
        left = tokens
        while left:  # a text that ends early is followed by another
            left -= await streamed(port, next(prompts), left)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return clients * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128, help="for each client in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    # The number comes first, so that no prompt is found in the cache.
    prompts = (f"{n}. Here is a very long story about {x}. Once" for n, x in enumerate(itertools.cycle(TOPICS)))
    threads = ("--threads", options.threads) if options.threads else ()
    best = {1: 0.0, 8: 0.0}
    with load.server("hybrid", "serve", f"m={options.model}", "--port", 0, "--json", *threads) as port:
        uvloop.run(rate(port, 8, 4, prompts))
        for _, clients in itertools.product(range(options.rounds), best):
            best[clients] = max(best[clients], uvloop.run(rate(port, clients, options.tokens, prompts)))
    header("Clients", "Tokens/s in all", "Against one client")
    for clients, each in best.items():
        row(clients, f"{each:.1f}", f"{each / best[1]:.2f}")


if __name__ == "__main__":
    main()
