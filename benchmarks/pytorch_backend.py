"""`torch.compile(backend="hybrid")` beside eager PyTorch, for inference and for a forward and backward pass.

python -m benchmarks.pytorch_backend [MODEL ...]

"Default" has the weights as `from_pretrained` leaves them, which may be in a mapped file, and "frozen" passes
`freezing=True`. Rounds are interleaved, and each route's best median counts. Run nothing else meanwhile.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.engine import median_seconds
from benchmarks.pytorch_models import module
from hybrid.pytorch.backend import backend

INPUTS: dict[str, Callable[[int], torch.Tensor]] = {
    "resnet50": lambda batch: torch.randn(batch, 3, 224, 224),
    "minilm": lambda batch: torch.randint(1000, (batch, 128)),
}
TRAINING_BATCH, ROUNDS = 4, 3


def cells(routes: list[Callable[..., Any]], x: torch.Tensor) -> list[str]:
    """The first route is eager mode."""
    expected, *results = (route(x) for route in routes)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-2 * float(expected.abs().max()))
    best = [float("inf")] * len(routes)
    for number, route in [*enumerate(routes)] * ROUNDS:
        time.sleep(0.1)  # for the last route's threads to stop spinning
        best[number] = min(best[number], median_seconds(route, (x,), 0.3))
    return [f"{1e3 * best[0]:.1f} ms", *(f"{1e3 * each:.1f} ms, {best[0] / each:.2f}×" for each in best[1:])]  # noqa: RUF001


def gradient_of(model: Any) -> Callable[[torch.Tensor], Any]:
    parameters = list(model.parameters())
    return lambda x: torch.autograd.grad(model(x).sin().mean(), parameters, allow_unused=True)[-1]


def main() -> None:
    torch.set_num_threads(2)
    print("| Model | Inference: eager | Default | Frozen | Gradients: eager | Backend |\n" + "|---" * 6 + "|")
    for name in sys.argv[1:] or INPUTS:
        torch.compiler.reset()
        model = module(name)
        plain, frozen = (
            torch.compile(model, backend=backend, dynamic=False, options={"threads": 2, "freezing": freezing})
            for freezing in (None, True)
        )
        with torch.no_grad():
            row = cells([model, plain, frozen], INPUTS[name](1))
        print(f"| {name} |", " | ".join(row), end=" | ", flush=True)
        print(
            " | ".join(cells([gradient_of(model), gradient_of(plain)], INPUTS[name](TRAINING_BATCH))), "|", flush=True
        )


if __name__ == "__main__":
    main()
