"""Special functions, by SciPy's names."""

from hybrid.core.misuse import explain_misuse as _explain_misuse
from hybrid.ops.bessel import i0, i0e, i1, i1e
from hybrid.ops.elementary import entr, exp2, logit, sinc, xlog1py, xlogy
from hybrid.ops.error_functions import erfc, erfcx, erfinv, log_ndtr, ndtr, ndtri
from hybrid.ops.gamma_functions import digamma, igamma, igammac, lgamma, mvlgamma, polygamma
from hybrid.ops.pointwise import round
from hybrid.ops.reductions import log_softmax, logsumexp, softmax
from hybrid.ops.transcendental import erf, expm1, log1p, sigmoid

expit, gammainc, gammaincc, gammaln, multigammaln, psi = sigmoid, igamma, igammac, lgamma, mvlgamma, digamma
modified_bessel_i0, modified_bessel_i1 = i0, i1

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammainc", "gammaincc", "gammaln",
    "i0", "i0e", "i1", "i1e", "log1p", "log_ndtr", "log_softmax", "logit", "logsumexp", "modified_bessel_i0",
    "modified_bessel_i1", "multigammaln", "ndtr", "ndtri", "polygamma", "psi", "round", "sinc", "softmax", "xlog1py",
    "xlogy",
]  # fmt: skip

_explain_misuse(globals())
