"""What the compiler made of a model, why it did not fuse more, where the time goes and where numbers differ."""

from hybrid.inspect.comparison import Check, Comparison, compare
from hybrid.inspect.inputs import example_inputs
from hybrid.inspect.listings import kernels, memory_plan, passes, plan, why_not_fused
from hybrid.inspect.lookup import values
from hybrid.inspect.modules import layers
from hybrid.inspect.overview import Summary, summary
from hybrid.inspect.page import report
from hybrid.inspect.records import tape

__all__ = [
    "Check",
    "Comparison",
    "Summary",
    "compare",
    "example_inputs",
    "kernels",
    "layers",
    "memory_plan",
    "passes",
    "plan",
    "report",
    "summary",
    "tape",
    "values",
    "why_not_fused",
]
