"""A lighter table than `op_table`, for the functions that are written over those.

A row is an expression, evaluated with `lib` as hybrid and as PyTorch, over the tensors of `OPERANDS` that it names.
A row that starts with "host" cannot be compiled, and one that starts with "flat" has no gradient to compare.
"""

# ruff: noqa: E501
import math

import numpy as np

_rng = np.random.default_rng(0)
inf, nan = math.inf, math.nan


def _uniform(*shape, low=-3, high=3):
    return _rng.uniform(low, high, shape)


_factor = _uniform(2, 3, 3)
OPERANDS = {
    "x": _uniform(3, 4), "y": _uniform(3, 4), "z": _uniform(2, 3, 4), "w": _uniform(4, 5), "v": _uniform(4),
    "u": _uniform(3), "s": np.array(1.5), "image": _uniform(2, 3, 4, 2), "tall": _uniform(30, 4),
    "unit": _uniform(3, 4, low=0.02, high=0.98), "plus": _uniform(3, 4, low=0.1, high=9),
    "square": _uniform(2, 3, 3) + 4 * np.eye(3), "spd": _factor @ _factor.swapaxes(1, 2) + np.eye(3),
    "wide": np.array([-30.3, -9.5, -4.2, -0.4, -1e-3, 1e-6, 0.3, 1.1, 2.5, 5.9, 6.5, 9.1, 17.5, 19, 60.2]),
    "tails": np.array([1e-30, 1e-12, 1e-5, 0.01, 0.24, 0.26, 0.4999, 0.5, 0.76, 0.999, 0.999999]),
    "edges": np.array([0, -0.0, 1, -1, 2, -2, inf, -inf, nan]),
    "extremes": np.array([[0, 1, 1e30, 1e30], [1e-30, 1, 1e30, 1e30], [1e30, 1e5, 1e-30, -1e-30]]),
    "holes": np.array([[1, nan, 3, 0.5], [nan, nan, nan, nan], [4, 2, -1, 7]]),
    "ties": np.array([[2.0, 0, 2, 1], [0, 0, 3, 3], [5, -1, 5, 5]]), "none": np.zeros((0, 4)),
    "rows": np.array([2, 0, 2]), "picks": np.array([[0, 2, 2, 1], [1, 2, 0, 1]]), "k": np.array([3, 0, 3, 3, 12, 18]),
    "places": np.array([[2, 0, 2, 1], [3, 1, 3, 0]]), "mask": _uniform(3, 4) > 0,
}  # fmt: skip

_UNARY = {
    "x": "sinh cosh asinh arcsinh arctan exp2 sinc frac deg2rad rad2deg absolute negative positive sgn fix conj real",
    "unit": "asin acos atanh arcsin arccos arctanh logit erfinv",
    "wide": "lgamma digamma erfc i0 special.erfcx special.ndtr special.log_ndtr special.i0e special.i1 special.i1e "
    "special.gammaln special.psi special.expit",
    "plus": "special.entr",
    "tails": "special.ndtri",
}
_AT_EDGES = (
    "sinh cosh asinh acosh asin acos atanh exp2 logit erfinv erfc lgamma digamma signbit isposinf isneginf isreal "
    "special.entr special.ndtr special.ndtri special.log_ndtr special.i0e special.i1e special.erfcx"
)
_BINARY = "atan2 arctan2 hypot logaddexp logaddexp2 copysign fmax fmin rsub true_divide divide multiply subtract"
_TESTS = "greater greater_equal less less_equal not_equal logical_xor"

ROWS = [
    *(f"lib.{name}({operand})" for operand, names in _UNARY.items() for name in names.split()),
    *(f"flat lib.{name}(edges)" for name in _AT_EDGES.split()),
    *(f"lib.{name}(x, v)" for name in (*_BINARY.split(), *_TESTS.split())),
    *(f"flat lib.{name}(edges[:, None], edges)" for name in ("atan2", "hypot", "logaddexp", "fmax", "xlogy")),
    *(f"x.scatter_reduce(0, picks, y[:2], '{how}', include_self={own})"
      for how in ("sum", "mean", "prod", "amax", "amin") for own in (True, False)),
    *(f"lib.quantile(x, lib.tensor([0.0, 0.3, 0.5, 1.0]).to(x), 1, interpolation='{how}')"
      for how in ("linear", "lower", "higher", "nearest", "midpoint")),
    *(f"host lib.linalg.matrix_norm(z, {order}), lib.linalg.norm(z, {order}, (2, 0), True)"
      for order in ("'fro'", "'nuc'", 1, -1, 2, -2, "inf", "-inf")),
    *"""
lib.acosh(plus + 1), lib.arccosh(plus + 1), lib.sinh(x * 0), lib.asinh(x * 0), lib.atanh(x * 0), lib.sinc(x * 0)
lib.erfinv(1 - tails[2:]), lib.erfinv(-tails), x.logit(0.1), x.round(decimals=1), (x * 90).round(decimals=-1)
lib.polygamma(1, wide), lib.polygamma(2, plus), lib.special.polygamma(3, x), lib.mvlgamma(plus + 1, 3)
lib.igamma(plus.detach(), unit * 12), lib.special.gammaincc(plus.detach() * 20, unit * 150), lib.igammac(unit.detach() / 9, plus)
lib.xlogy(x, plus), lib.special.xlog1py(x, plus), lib.xlogy(2, plus), lib.xlogy(ties, plus), lib.float_power(plus, 1.5)
x.clamp_min(0.5), x.clamp_max(y), lib.ldexp(x, rows[:, None]), lib.lgamma(k), lib.sinh(rows)
flat lib.heaviside(ties - 2, v), lib.gcd(k, k.flip(0) - 6), lib.lcm(k, k.flip(0)), k.bitwise_and(5), k.bitwise_not()
x.cumprod(1), ties.cumprod(1), z.cumprod(0), k.cumprod(0), s.cumprod(0), none.cumprod(0), wide.logcumsumexp(0)
flat extremes.cumprod(1), edges.cumprod(0), lib.ldexp(tails[:1], k * 11)
x.cummax(1), ties.cummax(1), ties.cummin(-1), z.cummin(1), s.cummax(0)
flat lib.special.modified_bessel_i0(wide), lib.special.modified_bessel_i1(wide)
flat x.scatter(0, picks, y, reduce='add'), x.clone().scatter_(0, picks, 2, reduce='multiply'), reversed(x), 1 << k, 99 >> rows
plus.polygamma(1), lib.relu_(x * 1), v.expand(size=(2, 4)), s * lib.randint(3, 4, (2,), requires_grad=False)
host lib.triangular_solve(z, square, transpose=True), x.triangular_solve(square, False, False, True).solution
flat holes.cummax(1), holes.cummin(0), edges.flip(0)[1:].logcumsumexp(0)
x.diff(), x.diff(2, 0), lib.diff(x, prepend=y, append=y), mask.diff()
lib.trapezoid(x), lib.trapz(x, u, dim=0), lib.trapezoid(z, y), lib.cumulative_trapezoid(x, dx=0.3)
x.index_add(0, rows, y, alpha=2), x.index_copy(0, rows[:2], y[:2]), x.index_fill(1, rows - 1, 2), x.index_fill(0, rows, s)
x.index_put((rows, rows), u, True), x.index_put((rows[:2],), v), x.put(k[:3], u, True), x.take(picks - 1)
host x.index_put((mask,), s), x.index_put((mask,), s, accumulate=True)
x.take_along_dim(picks[:1, :2], 1), lib.take_along_dim(x, picks), x.masked_scatter(mask, w), v.masked_scatter(mask, w)
ties.scatter_reduce(0, picks, ties[:2], 'amax'), ties.scatter_reduce(0, picks, ties[:2], 'amin', include_self=False)
ties.scatter_reduce(0, picks, ties[:2], 'prod'), k.scatter_reduce(0, rows, -k, 'mean'), x.index_reduce(0, rows, y, 'amax')
x.slice_scatter(y[:, :2], 1, 1, None, 2), x.select_scatter(v, 0, -1), x.diagonal_scatter(u, 1)
lib.searchsorted(v.sort().values, x), lib.searchsorted(ties.sort().values, ties, right=True), lib.bucketize(2, k.sort().values)
lib.searchsorted(v, x, sorter=v.argsort(), side='right', out_int32=True), lib.bucketize(edges, k.sort().values), lib.bucketize(x, none[:, 0])
lib.isin(k, picks), lib.isin(edges, holes, invert=True), lib.isin(k, 3), lib.isin(edges, edges)
flat k.bincount(), rows.bincount(u, 5), k[:0].bincount(), x.histc(5), lib.histc(ties, 4, 0, 3), s.histc(3)
mask.argwhere(), lib.unique_consecutive(k, return_inverse=True, return_counts=True), lib.repeat_interleave(rows)
flat ties.t().unique_consecutive(dim=0), x.repeat_interleave(rows, 0, output_size=4)
x.median(), ties.median(), x.median(1), z.median(1, True), s.median(0), x.kthvalue(2), z.kthvalue(3, 1, True), x.msort()
flat holes.median(), holes.median(1), holes.nanmedian(), holes.nanmedian(1).values, holes.quantile(0.5, 1), holes.nanquantile(0.4, 1)
ties.mode(), ties.mode(0, True).values, k.mode(), x.quantile(0.3), z.quantile(0.7, 1, True), z.quantile(0.2, keepdim=True)
holes.nansum(1), holes[::2].nanmean(1), ties.count_nonzero(0), lib.count_nonzero(ties), lib.var_mean(x, 1), lib.std_mean(x, False)
flat x.aminmax(dim=1), lib.aminmax(x)
x.cov(), v.cov(correction=0), x.cov(fweights=picks[1] + 1, aweights=plus[0].detach()), x.corrcoef(), x.dist(y, 3), z.renorm(2, 1, 5)
x.broadcast_to((2, 3, 4)), z.sum_to_size(3, 1), z.select(1, -1), x.t().ravel(), z.adjoint(), z.swapaxes(0, 2), z.swapdims(0, 1), z.mH
x.tile(2), lib.tile(v, (2, 1, 3)), x.fliplr(), x.flipud(), x.rot90(), z.rot90(2, (2, 0)), z.rot90(-1, (1, 2)), x.rot90(4)
z.movedim((0, 1), (2, 0)), z.moveaxis(0, -1), x.as_strided((2, 3), (1, 2), 1), x.split_with_sizes([1, 3], 1), x.split(split_size=2)
lib.atleast_1d(s), lib.atleast_2d(v, s), lib.atleast_3d(v), lib.atleast_3d(x, s, z), lib.concatenate([x, y], axis=1)
lib.hstack([x, y]), lib.hstack([v, u]), lib.vstack([x, v]), lib.row_stack([v, v]), lib.dstack([x, y]), lib.column_stack([u, x])
x.tensor_split(3, 1), z.tensor_split([1, 7], -1), x.hsplit(2), x.vsplit([1]), z.dsplit(4)
lib.meshgrid(u, v, indexing='ij'), lib.meshgrid([u, v, u], indexing='xy'), lib.cartesian_prod(u, v), lib.block_diag(x, v, s)
lib.combinations(v), lib.combinations(u, 3, True), x.diag_embed(), z.diag_embed(-1, 3, 1), x.diagflat(1), x.trace()
x[tuple(lib.tril_indices(3, 4, -1))], x[tuple(lib.triu_indices(3, 4, 1))], lib.unravel_index(k, (4, 5)), x.new_zeros(lib.broadcast_shapes((3, 1), 4))
lib.addmm(w[0], x, w, beta=0.5, alpha=2), u.addmv(x, v), x.addr(u, v), lib.baddbmm(s, z, z.mT), lib.addbmm(s, z, z.mT, beta=0)
lib.tensordot(z, x), lib.tensordot(z, w, ([2], [0])), lib.tensordot(u, v, 0), z.inner(x), x.kron(v), lib.kron(z, w), u.ger(v), v.vdot(v)
x.cross(y, 0), lib.linalg.cross(x.t(), u[None]), lib.linalg.vecdot(x, v), lib.linalg.diagonal(z), lib.linalg.vander(v)
lib.cdist(x, y), lib.cdist(z, y, 1), lib.cdist(x, x), lib.cdist(tall, x), lib.cdist(x, y, inf), lib.pdist(x), lib.pdist(x, 3)
lib.linalg.multi_dot([u, x, w]), lib.linalg.matmul(x, w), square.matrix_power(5), lib.linalg.matrix_power(square, 0)
s * lib.hann_window(6), s * lib.hamming_window(5, False), s * lib.bartlett_window(4), s * lib.blackman_window(7), s * lib.kaiser_window(5)
s * lib.logspace(-1, 2, 4), s * lib.hann_window(1), s * lib.scalar_tensor(2), lib.asarray(k, copy=True), lib.detach(x)
host lib.linalg.cholesky(spd), lib.linalg.cholesky(spd, upper=True), lib.cholesky(spd), square.inverse(), lib.linalg.matrix_power(square, -1)
host lib.linalg.solve_triangular(square, z, upper=True), lib.linalg.solve_triangular(square, x.t(), upper=False, left=False, unitriangular=True)
host lib.cholesky_solve(z, lib.linalg.cholesky(spd)), lib.cholesky_inverse(lib.linalg.cholesky(spd, upper=True), True), lib.linalg.solve(square, z.mT, left=False)
host square.det(), lib.linalg.det(x[:, :3] * (rows > 0)[:, None]), square.slogdet().logabsdet, lib.linalg.slogdet(-square).sign, spd.logdet()
host lib.linalg.eigvalsh(spd), lib.linalg.eigh(spd).eigenvectors.square(), lib.linalg.eigvalsh(square, 'U'), lib.svd(z).V.square()
host lib.linalg.qr(z), lib.linalg.qr(z.mT), lib.qr(square), lib.linalg.pinv(z), z.mT.pinverse(), lib.linalg.lstsq(tall, tall[:, 0].exp()).solution
host lib.linalg.matrix_rank(x.t() @ x), lib.linalg.cond(square), lib.linalg.cond(square.detach(), 1), (square / 3).matrix_exp(), lib.linalg.matrix_exp(-spd / 4)
lib.sparse.mm(coo(lib, places, v), w), lib.spmm(coo(lib, places, v.detach()), w), coo(lib, places, v).to_dense(), lib.sparse.addmm(s, coo(lib, places, v), w)
coo(lib, places, v.detach()) @ w, lib.mm(coo(lib, places, v.detach()).t(), x), w.t() @ coo(lib, places, v.detach()).t(), x + coo(lib, places, v)
coo(lib, places, v).coalesce().values(), coo(lib, places, v).coalesce().indices(), lib.sparse.softmax(coo(lib, places, v), 0).to_dense()
lib.sparse.sum(coo(lib, places, v)), lib.sparse.sum(coo(lib, places, v), 1).to_dense(), (coo(lib, places, v) * 2 - coo(lib, places.flip(1), v) / 4).to_dense()
flat ties.to_sparse().indices(), ties.to_sparse().values(), (x * (rows > 0)[:, None]).to_sparse(1).values(), (coo(lib, places, v) * x).to_dense()
host lib.sparse_coo_tensor(places, w).to_dense(), lib.sparse.mm(lib.diag(u).to_sparse(), x)
(x * 1).index_add_(0, rows, y), (x * 1).masked_scatter_(mask, y), (x * 1).addmm_(y, w[:, :4]), (x * 1).fill_diagonal_(2), (tall * 1).fill_diagonal_(0, True)
(x * 1).add_(0.5, y), (x * 1).addcmul_(2, x, y), (x * 1).mul_(other=y), (x * 1).cumsum_(1), (x * 1).index_put_((rows, rows), u, accumulate=True)
flat x.clone().unsqueeze_(0).transpose_(0, 2).squeeze_(), x.clone().t_(), x.clone().resize_(2, 5), x.clone().resize_as_(v), x.clone().detach_()
flat lib.add(x, y, out=x.new_empty(3, 4)), lib.max(x, 1, out=(x.new(), k.new())), lib.arange(4, out=x.new()), lib.matmul(x, w, out=x.new_empty(0))
flat x.type(lib.LongTensor), k.type('torch.DoubleTensor'), k.byte(), k.char(), k.short(), k.type(lib.Tensor), x.new_ones(size=(2,)), x.new(x.size()).zero_()
image.contiguous(memory_format=lib.channels_last), image.to(memory_format=lib.channels_last).clone(memory_format=lib.contiguous_format)
flat lib.frexp(wide), edges.frexp(), lib.frexp(ties), lib.fill(x, 2), x.conj_physical(), lib.conj_physical(x), x.resize(4, 3), lib.angle(x)
holes.median(), holes[1].nanmedian(), edges[:7].abs().flip(0)[:2].repeat(2)[::2].median(), holes.median(1).values
flat x.float().view(lib.int32), k.view(lib.uint8), k.to(lib.uint8).view(lib.int16), k.int().view(lib.float32).view(lib.int64), mask.view(lib.uint8), x.half().view(lib.int16)
lib.view_as_real(lib.complex(x, y) * lib.polar(plus, v) / (lib.complex(y, x) + 2j) - x), lib.imag(1j * x), lib.real(lib.exp(x * 1j)), lib.complex(x, y).conj().imag
lib.adjoint(lib.complex(x, y)).imag, mask.isinf(), mask.isfinite(), lib.isclose(k + 2**30, k * 2 + 2**30, 0, 0), (k > 0).byte().mul(2).logit()
lib.abs(lib.complex(ties, ties)), lib.angle(lib.complex(x, y)), lib.view_as_real(lib.complex(x, y).sqrt() + lib.complex(x, y).log() ** 2 + 2 ** lib.complex(y, x))
lib.view_as_real(lib.view_as_complex(image).transpose(0, 1)[1:, ..., None].sum(1).mean(0)), lib.cat([lib.complex(x, y), x], 1).roll(1, 1).real
(lib.complex(x, y) @ lib.complex(w, w * 2)).abs(), lib.einsum('ab,bc,a->c', lib.complex(x, y), lib.complex(w, w), lib.complex(u, u)).imag, lib.where(mask, lib.complex(x, y), 1j).imag
flat x.to(lib.complex128).real, lib.zeros_like(lib.complex(x, y)).imag, lib.ones(2, dtype=lib.cfloat).real, lib.tensor([1 + 2j, 3]).imag, lib.complex(x, y) == lib.complex(x, x)
lib.view_as_real(lib.fft.fft(x)), lib.view_as_real(lib.fft.ifft(lib.complex(x, y), 5, 0, 'ortho')), lib.fft.rfft(z, 3, norm='forward').abs(), lib.fft.irfft(lib.complex(x, y)), lib.fft.irfft(lib.complex(x, y), 5)
lib.fft.fft(wide, 360, norm='ortho').real, lib.fft.fft(wide, 131, norm='ortho').imag, lib.fft.hfft(lib.complex(x, y), 7), lib.fft.ihfft(x).real, lib.fft.rfft(wide[:14] - 9, 262)[::131].angle()
lib.fft.fft2(z).real, lib.fft.ifft2(z, (2, 6)).real, lib.fft.irfft2(lib.fft.rfft2(z) ** 2, (3, 5)), lib.fft.irfftn(lib.fft.rfftn(z, dim=(2, 0))), lib.fft.ifftn(lib.fft.fftn(z) * v).real
lib.fft.fftshift(z), lib.fft.ifftshift(z, 1), s * lib.fft.fftfreq(5, 0.1, dtype=s.dtype), s * lib.fft.rfftfreq(8, dtype=s.dtype)
lib.stft(tall.t(), 8, 3, 4, v, return_complex=True).abs(), tall[:, 0].stft(6, 2, pad_mode='constant', normalized=True, onesided=False, return_complex=False)
lib.istft(lib.stft(tall.t(), 8, 2, return_complex=True) * wide[:5, None], 8, 2, length=33), lib.istft(lib.complex(x, y), 4, 1, window=plus[0], center=False, normalized=True)
lib.vmap(lib.dot)(x, y), lib.vmap(lambda a, b: (a * b, a.sum()), (1, None), (1, 0))(x, u), lib.func.vmap(lib.func.grad(lambda a, b: (a * b).sin().sum()), (None, 0))(v, x)
lib.func.jacrev(lambda a, b: (a * b).sin(), (0, 1))(v, x), lib.func.jacfwd(lib.exp)(u), lib.func.hessian(lambda a: a.prod() * s)(v), lib.func.grad(lib.func.grad(lib.sin))(s)
lib.func.jvp(lambda a, b: a.sin() @ b, (x, w), (y, w)), lib.func.vjp(lambda a: a.exp(), x)[1](y), lib.func.grad_and_value(lambda a: (a.square().sum(), a * 2), has_aux=True)(v)
""".strip().splitlines(),
]  # fmt: skip


def coo(lib, places, values):
    return lib.sparse_coo_tensor(places, values, (3, 4))
