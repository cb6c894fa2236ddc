"""A convolution's weight gradient is traced as a product with its windows. For 3x3 windows the CPU has a faster way."""

from __future__ import annotations

from hybrid.codegen.cpu.llvm.emitter import ceildiv
from hybrid.codegen.cpu.schedules.filter_gradient import BLOCK_CHANNELS
from hybrid.codegen.cpu.schedules.winograd_transforms import SIDES
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.sizes import product
from hybrid.ir.graph.builder import emit
from hybrid.ir.graph.nodes import Node
from hybrid.ir.passes.patterns import ANY, Pattern, X, op, rule

_WIDEST_VECTOR = 16
_LEAST_PIXELS = 64
_UNITS = 16  # for threads to share; with few channels, each is a part of the pixels
_PIXELS_PER_PART = 1024
_PADDED = op.place(op.broadcast(0), X)


def _threes(x: Pattern, axis: int) -> Pattern:
    return op.window(x).such_that(lambda node: node.attrs == {"axis": axis, "length": 3, "stride": 1, "dilation": 1})


_WINDOWS = op.permute(_threes(_threes(ANY.named("images"), 1), 3)).such_that(
    lambda node: node.attrs["order"] == (0, 1, 3, 2, 4, 5)
)


@rule(op.matmul(ANY.named("gradients"), op.reshape(_WINDOWS.named("windows")).named("rows")))
def transform_filter_gradient(node: Node, gradients: Node, rows: Node, windows: Node, images: Node) -> Node | None:
    (count, height, width, _, _, channels), pixels = windows.shape, product(windows.shape[:3])
    if node.dtype is not float32 or node.attrs or rows.shape != (pixels, 9 * channels) or len(node.shape) != 2:
        return None
    columns = node.shape[0]
    if not isinstance(channels, int) or not isinstance(columns, int) or (channels | columns) % _WIDEST_VECTOR:
        return None
    side, parts = max(SIDES), ceildiv(_UNITS, ceildiv(channels, BLOCK_CHANNELS) * ceildiv(columns, BLOCK_CHANNELS))
    if isinstance(height, int) and isinstance(width, int):
        products = {each: (each + 2) ** 2 * ceildiv(height, each) * ceildiv(width, each) for each in SIDES}
        side = min(products, key=products.__getitem__)
        if products[side] > 6 * height * width:  # of the 9 that each pixel takes directly
            return None
    elif 1 in (height, width):
        return None
    if isinstance(pixels, int):
        if pixels < _LEAST_PIXELS:
            return None
        parts = min(parts, ceildiv(pixels, _PIXELS_PER_PART))
    x, top, left = _unpadded(images)
    g = emit("reshape", emit("permute", gradients, order=(1, 0)), shape=(count, height, width, columns))
    partial = emit("filter_gradient", x, g, top=top, left=left, side=side, parts=parts, terms=ceildiv(pixels, parts))
    total = emit("reshape", emit("sum", partial, axes=(0,)), shape=(channels, 9, columns))
    return emit("reshape", emit("permute", total, order=(2, 1, 0)), shape=node.shape)


def _unpadded(images: Node) -> tuple[Node, int, int]:
    """The images without their border of zeros, and its height and width before them."""
    if (found := _PADDED.match(images)) and set(images.attrs["steps"]) == {1}:
        x, (_, top, left, _) = found["x"], images.attrs["starts"]
        if x.shape[::3] == images.shape[::3] and isinstance(top, int) and isinstance(left, int):
            return x, top, left
    return images, 0, 0
