"""The rarer functions of tensors and their methods, which are imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from hybrid.core import misuse
from hybrid.ops.in_place import in_place

# Where the modules of the tables are, unless they are in `ops`.
_PLACES = {name: name for name in ("fft", "func", "linalg", "sparse")}
_PLACES |= {name: f"complex_numbers.{name}" for name in ("arithmetic", "pairs")}


def _table(**modules: str) -> dict[str, tuple[str, str]]:
    """For each name, its module and its name there. `other=own` is a second name."""
    return {
        word.partition("=")[0]: (_PLACES.get(module, f"ops.{module}"), word.split("=")[-1])
        for module, words in modules.items()
        for word in words.split()
    }


_BOTH = _table(
    arithmetic="angle",
    arranging="adjoint as_strided broadcast_to diag_embed diagflat dsplit fliplr flipud hsplit ravel rot90 select "
    "swapaxes tensor_split tile vsplit",
    bessel="i0",
    contractions="addbmm addmm addmv addr baddbmm cross inner kron",
    elementary="acos acosh asin asinh atan2 atanh clamp_max clamp_min copysign cosh deg2rad exp2 float_power fmax fmin "
    "frac gcd heaviside hypot isneginf isposinf isreal lcm ldexp logaddexp logaddexp2 logical_xor logit rad2deg "
    "signbit sinc sinh true_divide xlogy arccos=acos arccosh=acosh arcsin=asin arcsinh=asinh arctan2=atan2 "
    "arctanh=atanh conj conj_physical=conj frexp",
    error_functions="erfc erfinv",
    fft="stft",
    gamma_functions="digamma igamma igammac lgamma mvlgamma",
    linalg="cholesky cholesky_inverse cholesky_solve det logdet matrix_exp matrix_power slogdet inverse=inv "
    "pinverse=_pinverse qr=_qr svd=_svd triangular_solve=_triangular_solve",
    methods="is_complex is_nonzero",
    pointwise="positive absolute=abs divide=div fix=trunc greater=gt greater_equal=ge less=lt "
    "less_equal=le multiply=mul negative=neg not_equal=ne sgn=sign subtract=sub",
    products="ger=outer vdot=dot",
    running="cummax cummin cumprod diff logcumsumexp",
    scattering="diagonal_scatter index_add index_copy index_fill index_put index_reduce masked_scatter put "
    "scatter_reduce select_scatter slice_scatter take take_along_dim",
    searching="bincount histc",
    selection="argwhere unique_consecutive",
    shapes="moveaxis=movedim split_with_sizes=split swapdims=transpose",
    statistics="aminmax corrcoef count_nonzero cov dist kthvalue median mode msort nanmean nanmedian nanquantile "
    "nansum quantile renorm",
    transcendental="arctan=atan",
)
FUNCTIONS = _BOTH | _table(
    arranging="atleast_1d atleast_2d atleast_3d block_diag broadcast_shapes cartesian_prod column_stack combinations "
    "dstack hstack meshgrid tril_indices triu_indices unravel_index vstack row_stack=vstack",
    contractions="cdist pdist tensordot",
    creation="asarray logspace scalar_tensor",
    elementary="real rsub",
    fft="istft",
    func="vmap",
    gamma_functions="polygamma",
    pairs="complex imag polar view_as_complex view_as_real",
    methods="detach fill typename is_floating_point numel relu_ _assert=assert_true",
    promotion="can_cast iinfo promote_types result_type",
    running="cumulative_trapezoid trapezoid trapz=trapezoid",
    searching="bucketize isin searchsorted",
    shapes="concatenate=cat",
    sparse="sparse_coo_tensor spmm=mm",
    statistics="std_mean var_mean",
    variates="binomial poisson _standard_gamma=standard_gamma",
    windows="bartlett_window blackman_window hamming_window hann_window kaiser_window",
)
_METHODS = _BOTH | _table(
    arranging="sum_to_size",
    contractions="trace",
    methods="apply_ record_stream resize "
    "cuda data_ptr detach_ fill_diagonal_ get_device is_pinned is_same_size is_signed new new_empty pin_memory "
    "resize_ resize_as_ squeeze_ t_ transpose_ unsqueeze_ ndimension=dim nelement=numel swapaxes_=transpose_ "
    "swapdims_=transpose_ polygamma",
    pointwise="bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor",
    sampling="bernoulli",
    sharing="is_shared share_memory_",
    sparse="to_dense to_sparse to_sparse_coo=to_sparse",
    variates="cauchy_ exponential_ geometric_ log_normal_ random_",
)
# The methods that have a twin which writes in place, beside those that `Tensor` defines itself.
_IN_PLACE = """
    absolute acos acosh addbmm addmm addmv addr arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh baddbmm bitwise_left_shift bitwise_not bitwise_right_shift ceil clamp_max clamp_min clip copysign cos
    cosh cumprod cumsum deg2rad digamma divide eq erf erfc erfinv exp2 expm1 fix floor fmod frac gcd ge greater
    greater_equal gt heaviside hypot i0 igamma igammac index_add index_copy index_fill index_put index_reduce lcm ldexp
    le less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit lt
    masked_scatter multiply mvlgamma nan_to_num ne negative not_equal polygamma put
    rad2deg reciprocal renorm round rsqrt
    scatter_reduce sgn sign sin sinc sinh square subtract tan true_divide trunc xlogy
"""


def _loaded(name: str, module: str, own_name: str) -> Callable[..., Any]:
    return misuse.explaining(getattr(importlib.import_module(f"hybrid.{module}"), own_name), name)


def function(name: str) -> Callable[..., Any]:
    """The public function of that name."""
    public = _loaded(name, *FUNCTIONS[name])
    public.__module__, public.__qualname__ = "hybrid", name  # where pickle will look
    return public


class _LateMethod:
    """Stands in a class until its first use. A `__getattr__` there would slow every other attribute."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        name = self.name
        method = _loaded(name, *_METHODS[name]) if name in _METHODS else in_place(getattr(self.owner, name[:-1]))
        setattr(self.owner, name, method)
        return method.__get__(instance, kind)


def late_methods(owner: type) -> dict[str, object]:
    """What the tensor class holds for each of the rarer methods."""
    return {name: _LateMethod(owner, name) for name in (*_METHODS, *(f"{each}_" for each in _IN_PLACE.split()))}
