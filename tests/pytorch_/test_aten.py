"""Each entry of the importer's table against PyTorch, as export gives it and in core ATen."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.ports import bind_dims
from hybrid.ir.graph.verify import verify
from hybrid.pytorch.interpreter import entry_of

aten = torch.ops.aten


def image(x):
    return x.reshape(-1, 4, 6, 5)


def volume(x):
    return x.reshape(-1, 2, 3, 4, 5)


def weights(*shape):
    return (torch.arange(math.prod(shape)) * 0.7).sin().reshape(shape)


def places(x, limit):
    return (x.abs() * 1000).long() % limit


def pointwise(x):
    unary = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan isfinite log log10
        log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"""
    binary = """add sub rsub mul div atan2 eq ne lt le gt ge fmod remainder maximum minimum max min pow floor_divide
        logical_and logical_or logical_xor true_divide isclose"""
    y, n = x.flip(1), (x * 9).long()
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])
    yield from (getattr(torch, name)(x) for name in unary.split())
    yield from (getattr(torch, name)(x, y) for name in binary.split())
    yield from (
        torch.atan2(edges[:, None], edges),
        x.round(decimals=1),
        x.log().nan_to_num(),
        2**x,
        x**3,
        1 - x,
        n / 2,
        n // 4,
        n % -3,
        ~n,
    )
    yield from (n & 5, n | 2, n ^ n.flip(1), n.abs() << 2, n >> 1, n.bitwise_and(3), (n > 0) | (x < -1), n.sqrt())
    yield from (aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2, 3), x.add(y, alpha=2), n.div(3, rounding_mode="trunc"))
    yield from (x.clamp(-1, 0.5), x.clamp(y), x.clamp_max(0), n.clamp(0.5), x.lerp(y, 0.3), x.addcmul(x, y, value=2))
    yield from (x.where(x > y, 2), x.masked_fill(x > 0, -math.inf), x.half().float(), x.view(torch.int32), x.type_as(n))


def rarer(x):
    y, n = x.flip(1), places(x, 5)
    yield from (getattr(torch, name)(x) for name in ("exp2", "signbit", "lgamma", "erfc", "erfinv"))
    yield from (getattr(torch, name)(x, y) for name in ("hypot", "copysign", "fmax", "fmin"))
    yield from (*x.cummax(1), *x.cummin(0), x.logcumsumexp(1), *x.kthvalue(3), x.histc(4, -1, 2), x.abs().digamma())
    yield from (n.flatten().bincount(), torch.isin(n, torch.tensor([1, 3])))
    rows, small = torch.tensor([1, 0, 1]), x[:, :4]
    yield from (x.diff(dim=0), n.diff(2, prepend=n[:, :1]), *torch.meshgrid(x[:, 0], x[0], indexing="xy"), x.i0())
    yield from (x.multiply(2), x.divide(y), x.index_fill(1, rows, 2), x.index_reduce(1, rows, y[:, :3], "amax"))
    yield from (x.take(n), x.put(rows, y[0, :3], True), n.mode().values, x.log().nanmedian(1).values)
    yield from (
        F.bilinear(small, small, weights(2, 4, 4)),
        x.scatter(1, n, 2.0, reduce="add"),
        x.abs().polygamma(1) / 1e9,
    )
    yield from (x[:2, :2].clone().fill_diagonal_(3), x[:2, :3].diagonal_scatter(y[0, :2], 1))


def activations(x):
    names = "gelu silu relu6 leaky_relu softplus logsigmoid hardsigmoid hardswish mish elu selu celu hardtanh softsign"
    yield from (getattr(F, name)(x * 3) for name in names.split())
    yield from (F.gelu(x, approximate="tanh"), F.prelu(image(x), weights(4)), F.glu(x), F.softshrink(x), x.logit(0.1))
    yield from (F.threshold(x, 0.1, 5), F.hardtanh((x * 3).long(), -1, 2), aten.elu(x, 2, 3, 0.5), F.softplus(x, 2, 1))


def views(x):
    y = image(x)
    yield from (x.t(), x.T, y.mT, y.permute(3, 1, 0, 2), y.flatten(1, 2), y[:, None].squeeze(1), y.movedim(0, 2))
    yield from (
        x[:, 3:-5:2],
        x[1:],
        x[-1],
        y[..., -2],
        x.narrow(1, 2, 3),
        x.flip(0, 1),
        x.roll(2),
        y.roll((1, -2), (0, 3)),
    )
    yield from (*x.split(50, 1), *y.chunk(4, 3), *y.unbind(1), *x.split([20, 100], 1), torch.stack([x, -x], 1))
    yield from (torch.cat([x, x.long()]), x.repeat(2, 1, 3), y[:, :1].expand(-1, 3, -1, -1), y.diagonal(1, 2, 3))
    yield from (y.tril(1), y.triu(), x.unfold(1, 7, 3), F.pixel_shuffle(y, 2), F.pixel_unshuffle(y[..., :4], 2))
    yield from (
        x.as_strided((4, 5), (7, 2), 3),
        y.mT.as_strided((3, 3), (5, 1)),
        x[:, 2:50].as_strided((3, 4), (5, 2), 4),
    )
    yield from (x.slice_scatter(x[:, :3], 1, 4, 10, 2), y.select_scatter(y[:, 0], 1, -1), aten.copy(x, x[0].long()))
    yield from (
        x * x.numel() + x.stride(0),
        x.swapaxes(0, 1),
        x.tile(2),
        torch.diag_embed(y),
        x.unflatten(1, (-1, 8)),
    )


def writes(x):
    y = x.clone()
    y[:, 2:5] += 1
    y[x > 1] = 7
    y[0] = x[-1]
    y.t()[3].mul_(2)
    seen = (x + 1).view(-1)
    seen[::2].zero_()
    return y, seen, (x * 2).relu_().add_(x)


def indices(x):
    y, at = image(x), places(x, 4)
    few, rows = at[0, :3], torch.tensor([3, 0, 2])
    yield from (y[:, few], y[:, few, :, few - 2], y[:, :, few[:, None], few], y[..., at[0, 0]], x.gather(1, at))
    yield from (
        x[x > 0],
        y[y[..., 0] > 0],
        x.nonzero(),
        *torch.where(x > 1),
        x.masked_select(x < 0),
        *at.unique(True, True),
    )
    yield from (y.index_select(1, few), F.embedding(at, weights(4, 3)), F.one_hot(at, 5), x.masked_scatter(x > 0, -x))
    yield from (x.scatter(1, at, 2.0), x.scatter_add(1, at, x), y.index_add(1, few, y[:, :3], alpha=2))
    yield from (y.index_copy(1, rows, y[:, :3]), y.index_fill(1, few, 3), x.repeat_interleave(2, 0))
    yield from (
        aten.index_put(y, [None, rows, None, rows], y[0, 0, :, 0]),
        aten.index_put(y, [None, few], y[:, :1], True),
    )
    yield from (x[:, :3].repeat_interleave(few, 1), torch.bucketize(x, weights(9).sort()[0], right=True))
    yield torch.searchsorted(x.sort()[0], x[:, :9])
    for how in ("sum", "prod", "mean", "amax", "amin"):
        yield from (x.scatter_reduce(1, at[:, :9], x, how, include_self=own) for own in (True, False))
    for mode in ("sum", "mean", "max"):
        yield F.embedding_bag(at[0], weights(4, 3), torch.tensor([0, 5, 5, 40]), mode=mode, padding_idx=1)
    yield F.embedding_bag(at, weights(4, 3), padding_idx=-1)
    starts = torch.tensor([0, 9, 120])
    yield F.embedding_bag(at[0], weights(4, 3), starts, mode="sum", per_sample_weights=x[0], include_last_offset=True)


def reductions(x):
    y = image(x)
    yield from (x.sum(), y.sum((1, 3), True), (x > 0).sum(1), y.prod(3), y.mean(), y.mean(-1, dtype=torch.float64))
    yield from (y.amax((1, 2)), y.amin(), *y.max(1), *y.min(2, True), x.max(), x.argmax(), y.argmin(2), *x.topk(3))
    yield from ((y > 1).any(), (y > 1).any((1, 2)), (y > -2).all(1), x.logsumexp(1), y.cumsum(2), y.cumprod(3))
    yield from (*x.sort(0, True), *x.sort(stable=True), x.argsort(), x.softmax(0), x.log_softmax(1), x.norm(3, 1))
    yield from (
        x.var(),
        y.var(2, False),
        y.std((1, 2), correction=0.5),
        *torch.var_mean(y, 1),
        x.median(),
        *x.median(1),
    )
    yield from (aten._safe_softmax(x.masked_fill(x[:, :1] > 0, -math.inf), 1), F.normalize(x), y[..., :5, :].det())
    yield from (x @ x.T, y @ weights(5), torch.addmm(x[0, :3], x, weights(120, 3), beta=2, alpha=3), x[0].outer(x[0]))
    yield torch.addmm(x[0, :3], x * math.nan, weights(120, 3), alpha=0)
    yield from (torch.baddbmm(weights(6, 6), y[0], y[0].mT), torch.einsum("nchw,nchv->nwv", y, y), x[0] @ x[0])
    yield from (torch.cdist(y, y[..., :2, :], 1.5), F.pdist(y[0, 0]), F.cross_entropy(x, places(x[:, 0], 9)))


def creation(x):
    n = x.shape[0]
    yield from (
        torch.zeros(n, 2),
        torch.ones(n, dtype=torch.bool),
        torch.full((n,), n),
        x.new_full((2,), 1.5),
        x.new_ones(n),
    )
    yield from (torch.zeros_like(x), torch.full_like(x, 3, dtype=torch.int32), torch.empty(n, 2).fill_(4), torch.eye(n))
    yield from (torch.arange(-3.5, 2, dtype=torch.int32), torch.linspace(0.9, 4.9, 6, dtype=torch.int64))
    yield from (torch.arange(0, 3, 1.5, dtype=torch.int64), torch.arange(3.5, dtype=torch.int64))
    yield from (torch.arange(n), torch.arange(3 * n, 1, -2), torch.arange(0.5, n, 0.25), torch.linspace(-1, 2, 7))
    yield from (
        torch.scalar_tensor(n),
        torch.tensor([1.0, 2.0]) * n**-0.5,
        x[:, : math.ceil(n * 1.3)],
        x[:, : max(n, 3)],
    )


def norms(x):
    y, w, v = image(x), weights(4), weights(4).abs()
    yield from (
        F.layer_norm(y, (6, 5), weights(6, 5)),
        F.rms_norm(x, (120,)),
        F.group_norm(y, 2, w, v),
        F.instance_norm(y),
    )
    yield from (
        F.batch_norm(y, w, v, v, w),
        F.batch_norm(y, None, None, w, training=True),
        F.linear(y, weights(4, 5), w),
    )
    yield from (
        *torch.native_layer_norm(y, (5,), None, None, 1e-3),
        F.local_response_norm(y, 3),
        torch._weight_norm(x, x[:, :1]),
    )
    yield from torch.native_group_norm(y, w, None, y.shape[0], 4, 30, 2, 1e-3)
    yield from aten._native_batch_norm_legit.no_stats(y, w, v, True, 0.1, 1e-3)
    mean, variance = w.clone(), v.clone()
    yield from (F.batch_norm(y, mean, variance, training=True), mean, variance)


def attention(x):
    y, mask = image(x), weights(6, 6) > -0.5
    yield from (
        F.scaled_dot_product_attention(y, -y, y, each) for each in (None, mask, weights(6, 6), mask & mask[:, :1])
    )
    yield F.scaled_dot_product_attention(y, y[:, :2], y[:, 2:], is_causal=True, scale=0.3, enable_gqa=True)
    yield from aten._scaled_dot_product_flash_attention_for_cpu(y, -y, y, is_causal=True)


def windows(x):
    y, z = image(x), volume(x)
    yield from (F.conv2d(F.pad(y, (0, 1, 2, -1), value=fill), weights(2, 4, 3, 3), None, 2, 1) for fill in (0, 1))
    yield from (
        F.conv1d(y[0], weights(3, 6, 2), padding="same"),
        F.conv2d(y, weights(6, 2, 3, 2), weights(6), 2, 1, 1, 2),
    )
    yield from (F.conv3d(z, weights(3, 2, 2, 2, 2), dilation=(1, 2, 2)), F.conv2d(y[0], weights(2, 4, 1, 1)))
    yield from (
        F.conv_transpose2d(y, weights(4, 1, 3, 3), None, 2, 1, 1, 2),
        F.conv_transpose3d(z, weights(2, 1, 2, 2, 2)),
    )
    yield from (
        *F.max_pool2d(y, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(y[0], 2),
        F.max_pool2d(y, 2, 1, 0, 2),
    )
    yield from (*F.max_pool3d(z, 2, return_indices=True), F.avg_pool1d(y[0], 2), F.avg_pool2d(y, 3, 2, 1, True, False))
    yield from (
        F.avg_pool3d(z, 2, 1, 1, divisor_override=3),
        F.avg_pool2d(torch.full_like(y, 30000).half(), 2, divisor_override=8),
        F.adaptive_avg_pool1d(y[0], 3),
        F.adaptive_avg_pool2d(y, (4, 7)),
    )
    yield from (F.adaptive_avg_pool3d(z, 2), F.adaptive_avg_pool2d(y, 1), *F.adaptive_max_pool2d(y, (4, 2), True))
    yield from (
        F.pad(y, (1, 2, -1, 0), value=3),
        *(F.pad(y, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")),
    )
    yield from (
        aten.reflection_pad1d(y[0], (2, 1)),
        aten.reflection_pad3d(z, [1] * 6),
        aten.replication_pad3d(z, [2] * 6),
    )
    yield from (columns := F.unfold(y, (2, 3), 1, 1, 2), F.fold(columns, (6, 5), (2, 3), 1, 1, 2))


def resampling(x):
    y = image(x)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area"):
        yield from (F.interpolate(y, (9, 4), mode=mode), F.interpolate(y, scale_factor=1.7, mode=mode))
    yield from (
        F.interpolate(y, 8, mode="bilinear", align_corners=True),
        F.interpolate(y, 3, mode="bicubic", antialias=True),
    )
    yield from (F.interpolate(y[0], 7, mode="linear"), F.interpolate(volume(x), scale_factor=2, mode="trilinear"))
    yield from (aten.upsample_nearest2d(y, (9, 7), 1.5, 1.5), aten.upsample_bilinear2d(y, (4, 4), False))
    grid = F.affine_grid(x[:, :6].reshape(-1, 2, 3), (x.shape[0], 4, 3, 3), align_corners=False)
    yield from (
        F.grid_sample(y, grid, *how, align_corners=True) for how in (("bilinear", "zeros"), ("bicubic", "border"))
    )


def complex_numbers(x):
    y = image(x)
    turned = torch.view_as_complex(x.reshape(-1, 60, 2)) * torch.polar(weights(60).abs(), weights(60))
    yield from (
        torch.view_as_real(turned[:, 3:].conj() / (2 + 1j) - 1),
        turned.abs(),
        turned.angle(),
        turned.exp().imag,
    )
    yield from (torch.view_as_real(torch.fft.rfft2(y, norm="ortho")), torch.fft.fftn(y, dim=(1, 2)).real)
    yield from (torch.fft.irfft(turned), torch.fft.irfft2(torch.fft.rfft2(y), (6, 5)), torch.fft.ifft(turned).real)
    yield from (
        (turned * 1e25).abs() / 1e25,
        (turned * 1e25 / ((turned + 9) * 1e25)).real,
        (turned / weights(61)[1:]).imag,
    )
    yield torch.view_as_real(1 / (9 - turned))
    yield torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs()


def spectral_layers(x):
    spectrum, mixing = torch.fft.rfft2(image(x)), torch.view_as_complex(weights(4, 4, 2, 2, 2))
    kept = torch.zeros(x.shape[0], 4, 6, 3, dtype=torch.cfloat)
    kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], mixing)
    kept[:, :, -1] = spectrum[:, :, 0].conj()
    kept[:, 1, 3], kept[:, 2, 3] = weights(3), 2j
    kept[:, 3, 4].fill_(1 - 1j)
    kept *= 1 + 2j
    yield torch.fft.irfft2(kept, (6, 5))
    yield torch.view_as_real(spectrum[..., :2] @ mixing[0] + torch.zeros_like(spectrum)[..., :2])
    yield from (torch.zeros_like(spectrum, dtype=torch.int64), spectrum.new_zeros(2).imag)


def gradients(x):
    y, w, everything = image(x), weights(4), [True] * 3
    kernel, seed = weights(4, 2, 3, 3), y.flip(2)
    yield from aten.convolution_backward(
        seed[..., :3, :3], y, kernel, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, everything
    )
    yield from aten.convolution_backward(seed, y, kernel, [4], [1, 1], [1, 1], [1, 1], True, [0, 0], 2, everything)
    _, mean, scale = torch.native_layer_norm(y, (5,), weights(5), weights(5), 1e-3)
    yield from aten.native_layer_norm_backward(seed, y, (5,), mean, scale, weights(5), weights(5), everything)
    _, mean, scale = torch.native_group_norm(y, w, w, y.shape[0], 4, 30, 2, 1e-3)
    yield from aten.native_group_norm_backward(seed, y, mean, scale, w, y.shape[0], 4, 30, 2, everything)
    yield from (aten.embedding_dense_backward(y, places(y[..., 0], 7), 7, 2, scaled) for scaled in (False, True))
    yield aten.avg_pool2d_backward(seed[..., :3, :3], y, [3, 3], [2, 2], [1, 1], False, False, None)
    yield aten._adaptive_avg_pool2d_backward(seed[..., :4, :2], y)
    maxima, found = F.max_pool2d(y, 3, 1, return_indices=True)
    yield aten.max_pool2d_with_indices_backward(maxima, y, [3, 3], [1, 1], [0, 0], [1, 1], False, found)
    maxima, found = F.adaptive_max_pool2d(y, (4, 2), True)
    yield aten.adaptive_max_pool2d_backward(maxima, y, found)
    output, sums = aten._scaled_dot_product_flash_attention_for_cpu(y, seed, y)
    yield from aten._scaled_dot_product_flash_attention_for_cpu_backward(seed, y, seed, y, output, sums, 0.0, False)


GROUPS = [
    pointwise, rarer, activations, views, writes, indices, reductions, creation, norms, attention, windows, resampling,
    complex_numbers, spectral_layers, gradients,
]  # fmt: skip


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(self.function(*inputs))


def rows(count):
    return torch.randn(count, 120, generator=torch.Generator().manual_seed(count))


def check(graph, function, x):
    dims = bind_dims(graph.inputs, graph.conditions, [x.shape])
    with np.errstate(all="ignore"):
        results = interpret(graph, [x.numpy()], dims)
    for number, (result, expected) in enumerate(zip(results, function(x), strict=True)):
        where = f"result {number}, from {graph.results[number].origin}"
        assert result.dtype == expected.numpy().dtype, where
        np.testing.assert_allclose(result, expected.numpy(), 1e-4, 1e-4, err_msg=where, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", GROUPS)
def test_operators_agree_at_other_sizes(group):
    graph = hy.trace(Function(group), rows(3), dynamic=[{0: "n"}])
    verify(graph)
    for count in (4, 7):
        check(graph, group, rows(count))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", [views, indices, reductions, norms, windows, resampling])
def test_core_operators_agree(group):
    check(hy.trace(torch.export.export(Function(group), (rows(3),)).run_decompositions()), group, rows(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [lambda x: (x.T + 1).resize_(5), lambda x: aten.upsample_nearest2d(image(x), (8, 9), 1.45, None)]
)
def test_what_would_differ_is_refused(function):
    with pytest.raises(hy.UnsupportedError, match="only"):
        hy.trace(Function(lambda x: [function(x)]), rows(3))


def test_the_table_has_every_core_operator():
    names = (
        name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    )
    operators = [getattr(getattr(aten, name), overload or "default") for name, _, overload in names]
    core = [each for each in operators if torch.Tag.core in each.tags]
    assert len(core) > 180
    # These two write to an argument, so PyTorch first rewrites them as their pure forms.
    assert {str(each) for each in core if not entry_of(each)} == {
        "aten.atan2.out",
        "aten._native_batch_norm_legit.default",
    }


@pytest.mark.slow
def test_random_operators_draw_anew_from_their_distributions():
    def draws(x):
        dropped, kept = torch.native_dropout(x, 0.25, True)
        return torch.rand(x.shape), torch.randn_like(x), torch.randperm(50), dropped, kept, torch.randint(3, 5, x.shape)

    program = hy.compile(Function(draws), x := torch.ones(20_000))
    uniform, normal, order, dropped, kept, integers = program(x)
    assert abs(uniform.mean() - 0.5) < 0.02 and abs(normal.std() - 1) < 0.04 and abs(kept.float().mean() - 0.75) < 0.03
    assert sorted(order.tolist()) == list(range(50)) and set(integers.tolist()) == {3, 4}
    assert torch.allclose(dropped, kept / 0.75) and not torch.equal(program(x)[0], uniform)
