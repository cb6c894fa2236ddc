"""Functions of float16 tensors whose results fit that type, though their sums, counts or squares do not."""

import pytest

import hybrid as hy
from hybrid.nn import functional as F

IMAGE = hy.arange(144.0).view(1, 1, 12, 12) + 600
ROWS = hy.arange(24.0).sin().view(1, 3, 8)
SCORES, CLASSES = hy.tensor([0.0, 200.0]).repeat(400, 1), hy.zeros(400, dtype=hy.int64)

CASES = {
    "avg_pool with ceil_mode": (lambda x: F.avg_pool2d(x, 12, ceil_mode=True), IMAGE),
    "avg_pool without padding": (lambda x: F.avg_pool2d(x, 12, padding=1, count_include_pad=False), IMAGE),
    "avg_pool with a divisor": (lambda x: F.avg_pool2d(x, 12, divisor_override=100), IMAGE),
    "lp_pool": (lambda x: F.lp_pool2d(x, 2, 2), IMAGE),
    "local_response_norm": (lambda x: F.local_response_norm(x, 3), IMAGE),
    "cross_entropy": (lambda x: F.cross_entropy(x, CLASSES), SCORES),
    "weighted nll_loss": (lambda x: F.nll_loss(x, CLASSES + 1, x.new_full((2,), 200)), SCORES / -100),
    "weighted l1_loss": (lambda x: F.l1_loss(x, x.detach() - 1, weight=x.detach()), IMAGE),
    "kl_div": (lambda x: F.kl_div(-x, hy.ones_like(x), reduction="batchmean"), SCORES),
    "smooth_l1_loss, wide": (lambda x: F.smooth_l1_loss(x, x.detach() * 0, beta=300), IMAGE),
    "smooth_l1_loss, narrow": (lambda x: F.smooth_l1_loss(x, x.detach() * 0, beta=1e-5), ROWS),
    "binary_cross_entropy": (lambda x: F.binary_cross_entropy(x, x.detach()), hy.tensor([0.0, 1.0, 0.5])),
    "cosine_embedding_loss": (lambda x: F.cosine_embedding_loss(x, x.flip(0), x.new_ones(3)), ROWS[0] * 30),
    "cosine_similarity": (lambda x: F.cosine_similarity(x, x.flip(0)), ROWS[0] * 60000),
    "embedding_bag": (lambda x: F.embedding_bag(hy.arange(400)[None], x), SCORES),
    "attention with dropout": (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=1e-9), ROWS * 200),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_follow_float32(name):
    def run(dtype):
        function, values = CASES[name]
        x = values.half().to(dtype).requires_grad_()
        y = function(x)
        y.backward(hy.ones_like(y))
        assert y.dtype is x.grad.dtype is dtype
        return y.detach().float(), x.grad.float()

    for narrow, wide in zip(run(hy.float16), run(hy.float32), strict=True):
        assert (narrow - wide).abs().max() <= 0.01 * wide.abs().max() + 1e-7
