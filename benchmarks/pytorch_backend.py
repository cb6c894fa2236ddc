"""`torch.compile(backend="hybrid")` beside eager PyTorch, for inference and for a forward and backward pass.

python -m benchmarks.pytorch_backend [MODEL ...]

"Default" has the weights as `from_pretrained` leaves them, which may be in a mapped file, and "frozen" passes
`freezing=True`. Rounds are interleaved, and each route's best median counts. Run nothing else meanwhile.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.engine import median_seconds
from benchmarks.pytorch_models import module
from benchmarks.races import best_times
from benchmarks.tables import header, row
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
    timers = {str(number): partial(median_seconds, route, (x,)) for number, route in enumerate(routes)}
    best = list(best_times(timers, ROUNDS, 0.3).values())
    return [f"{1e3 * best[0]:.1f} ms", *(f"{1e3 * each:.1f} ms, {best[0] / each:.2f}×" for each in best[1:])]  # noqa: RUF001


def gradient_of(model: Any) -> Callable[[torch.Tensor], Any]:
    parameters = list(model.parameters())
    return lambda x: torch.autograd.grad(model(x).sin().mean(), parameters, allow_unused=True)[-1]


def main() -> None:
    torch.set_num_threads(2)
    header("Model", "Inference: eager", "Default", "Frozen", "Gradients: eager", "Backend")
    for name in sys.argv[1:] or INPUTS:
        torch.compiler.reset()
        model = module(name)
        plain, frozen = (
            torch.compile(model, backend=backend, dynamic=False, options={"threads": 2, "freezing": freezing})
            for freezing in (None, True)
        )
        with torch.no_grad():
            inference = cells([model, plain, frozen], INPUTS[name](1))
        row(name, *inference, *cells([gradient_of(model), gradient_of(plain)], INPUTS[name](TRAINING_BATCH)))


if __name__ == "__main__":
    main()
