"""An inference server that speaks the Open Inference Protocol v2, and OpenAI's for text. It needs the `serve` extra."""

from hybrid.serve.app import create_app
from hybrid.serve.limits import Limits

__all__ = ["Limits", "create_app"]
