"""Whether a graph treats the rows of a batch independently, so that calls may be joined and their results split."""

from hybrid.ir.passes.rows.proof import Batch, independent_batch

__all__ = ["Batch", "independent_batch"]
