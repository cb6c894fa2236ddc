"""Distributions against PyTorch's: densities, moments, divergences and their gradients, and the spread of draws."""

import importlib

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import distributions
from tests.peers import array, assert_close

pytestmark = pytest.mark.slow


def square(x):
    return x[..., :, None] * x[..., None, :] + x.new_tensor(np.eye(3).tolist())


def chain(D, a, b):
    parts = [D.PowerTransform(b), D.AffineTransform(a, -0.3), D.SoftplusTransform().inv.inv, D.SigmoidTransform()]
    return D.TransformedDistribution(D.Exponential(a[0]), [D.ComposeTransform(parts[:2]), *parts[2:]])


# Each takes the library's `distributions`, and two positive tensors of shapes [2, 3] and [3].
# fmt: off
TABLE = {
    **{name: lambda D, a, b, name=name: getattr(D, name)(a, b) for name in (
        "Normal", "Laplace", "Cauchy", "Gumbel", "Gamma", "Beta", "LogNormal")},
    **{name: lambda D, a, b, name=name: getattr(D, name)(a * b) for name in (
        "Exponential", "Chi2", "Dirichlet", "Poisson", "HalfNormal", "HalfCauchy", "Categorical", "OneHotCategorical",
        "OneHotCategoricalStraightThrough")},
    **{f"{name} logits": lambda D, a, b, name=name: getattr(D, name)(logits=a - b) for name in (
        "Bernoulli", "Geometric", "Categorical")},
    **{name: lambda D, a, b, name=name: getattr(D, name)(4, logits=a - b) for name in (
        "Binomial", "NegativeBinomial", "Multinomial")},
    **{name: lambda D, a, b, name=name: getattr(D, name)(b[0], a / 3) for name in (
        "RelaxedBernoulli", "RelaxedOneHotCategorical")},
    **{name: lambda D, a, b, name=name: D.MultivariateNormal(a, **{name: square(b)}) for name in (
        "covariance_matrix", "precision_matrix")},
    "scale_tril": lambda D, a, b: D.MultivariateNormal(b, scale_tril=square(a).tril()),
    "Bernoulli": lambda D, a, b: D.Bernoulli(a / 3),
    "Uniform": lambda D, a, b: D.Uniform(-a, b),
    "StudentT": lambda D, a, b: D.StudentT(a + 2, b, 0.5),
    "Independent": lambda D, a, b: D.Independent(D.Normal(a, b), 1),
    "Mixture": lambda D, a, b: D.MixtureSameFamily(D.Categorical(a), D.Normal(a * 2, b)),
    "squashed": lambda D, a, b: D.TransformedDistribution(D.Normal(a - 1, b / 2), D.TanhTransform(cache_size=1)),
    "chain": chain,
    "vectors": lambda D, a, b: D.TransformedDistribution(D.Normal(a, 1), D.IndependentTransform(D.ExpTransform(), 1)),
}
# fmt: on
QUANTITIES = ["mean", "mode", "variance", "stddev", "probs", "logits", "scale_tril", "precision_matrix"]
QUANTITIES += ["entropy", "enumerate_support"]
LACKING = [("Binomial", "entropy"), ("Binomial", "enumerate_support"), ("Multinomial", "entropy")]
each_distribution = pytest.mark.parametrize("name", TABLE)


def made(lib, name, seed=0):
    rng = np.random.default_rng(seed)
    leaves = [lib.tensor(rng.uniform(0.6, 2.5, shape), requires_grad=True) for shape in ((2, 3), (3,))]
    return TABLE[name](lib.distributions, *leaves), leaves


def with_gradients(lib, value, leaves):
    tracked = value.requires_grad and bool(value.isfinite().all())
    found = (
        lib.autograd.grad(value.sin().sum(), leaves, retain_graph=True, allow_unused=True) if tracked else [None] * 2
    )
    return [
        value,
        *(x.detach() * 0 if gradient is None else gradient for gradient, x in zip(found, leaves, strict=True)),
    ]


def answer(distribution, quantity):
    try:
        value = getattr(distribution, quantity)
        return value() if callable(value) else value
    except (NotImplementedError, AttributeError):
        return None


def compare(ours, theirs, our_leaves, their_leaves):
    for pair in zip(with_gradients(hy, ours, our_leaves), with_gradients(torch, theirs, their_leaves), strict=True):
        assert_close(*pair, 1e-6)


@each_distribution
def test_distribution_matches_pytorch(name):
    torch.manual_seed(0)
    (ours, our_leaves), (theirs, their_leaves) = made(hy, name), made(torch, name)
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert ours.has_rsample == theirs.has_rsample
    drawn = theirs.sample((4,))
    value = hy.tensor(array(drawn))
    compare(ours.log_prob(value), theirs.log_prob(drawn), our_leaves, their_leaves)
    larger = (5, 1, *ours.batch_shape)
    assert_close(ours.expand(larger).log_prob(value), theirs.expand(larger).log_prob(drawn), 1e-6)
    for quantity in QUANTITIES:
        if (name, quantity) not in LACKING and (expected := answer(theirs, quantity)) is not None:
            compare(answer(ours, quantity), expected, our_leaves, their_leaves)
    if name in ("Normal", "Laplace", "Cauchy", "Gumbel", "Uniform", "Exponential", "HalfNormal", "chain"):
        compare(ours.cdf(value), theirs.cdf(drawn), our_leaves, their_leaves)
        compare(ours.icdf(value.sigmoid() / 2), theirs.icdf(drawn.sigmoid() / 2), our_leaves, their_leaves)


@each_distribution
def test_draws_are_spread_as_in_pytorch(name):
    hy.manual_seed(0), torch.manual_seed(0)
    (ours, our_leaves), (theirs, their_leaves), count = made(hy, name), made(torch, name), 1200
    a, b = (each.rsample((count,)) if each.has_rsample else each.sample((count,)) for each in (ours, theirs))
    assert (array(a).dtype, a.shape, a.requires_grad) == (array(b).dtype, b.shape, b.requires_grad)
    assert ours.sample().shape == b.shape[1:] and not ours.sample().requires_grad
    for level in np.quantile(array(b), [0.1, 0.5, 0.9], axis=0):
        np.testing.assert_allclose((array(a) <= level).mean(0), (array(b) <= level).mean(0), atol=0.08)
    if ours.has_rsample:
        slopes = hy.autograd.grad(a.tanh().mean(), our_leaves[0]), torch.autograd.grad(b.tanh().mean(), their_leaves[0])
        assert_close(slopes[0][0], slopes[1][0], 0.015)


def test_a_single_choice_follows_its_chances():
    hy.manual_seed(0)
    chances = hy.tensor([0.1, 0.0, 0.6, 0.3])
    assert distributions.OneHotCategorical(chances.expand(4000, 4)).sample().mean(0).allclose(chances, atol=0.03)


SAME = "Normal Laplace Cauchy Gamma Beta LogNormal Exponential Dirichlet Poisson HalfNormal Categorical Bernoulli"
SAME += " OneHotCategorical Uniform Independent squashed"
PAIRS = [(name, name) for name in [*SAME.split(), "Geometric logits"]]
PAIRS += [(name, "Normal") for name in ("Laplace", "Gumbel", "Uniform", "Exponential", "Gamma", "Beta")]


@pytest.mark.parametrize(("first", "second"), [*PAIRS, ("Gamma", "Exponential"), ("scale_tril", "covariance_matrix")])
def test_divergence_matches_pytorch(first, second):
    def divergence(lib):
        (p, own), (q, other) = made(lib, first), made(lib, second, 1)
        return lib.distributions.kl_divergence(p, q), [own[0], other[1]]

    (ours, our_leaves), (theirs, their_leaves) = divergence(hy), divergence(torch)
    compare(ours, theirs, our_leaves, their_leaves)


def test_narrow_normals_have_a_finite_divergence():
    p, q = distributions.Normal(0, 1e-25), distributions.Normal(1e-25, 1e-25)
    assert distributions.kl_divergence(p, q).item() == pytest.approx(0.5, abs=1e-4)


def test_masked_classes_keep_entropy_and_gradients_finite():
    def run(lib):
        logits = lib.tensor([1.0, 2.0, 3.0], requires_grad=True)
        choice = lib.distributions.Categorical(logits=logits.masked_fill(logits > 2, -np.inf))
        (loss := choice.entropy() + choice.log_prob(lib.tensor(0))).backward()
        return loss, logits.grad

    for pair in zip(run(hy), run(torch), strict=True):
        assert_close(*pair, 1e-6)


def test_each_distribution_has_pytorchs_path():
    for name in ("Normal", "OneHotCategorical", "StudentT", "TransformedDistribution", "Chi2"):
        path = getattr(torch.distributions, name).__module__.replace("torch", "hybrid")
        assert getattr(importlib.import_module(path), name) is getattr(distributions, name)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda D: D.Normal(0, -1), "as scale"),
        (lambda D: D.Uniform(1, 0), "as low"),
        (lambda D: D.Categorical(hy.zeros(2)), "as probs"),
        (lambda D: D.Geometric(1.5), "as probs"),
        (lambda D: D.Bernoulli(), "either probs or logits"),
        (lambda D: D.Categorical(hy.ones(2)).log_prob(hy.tensor(2)), "as the value"),
        (lambda D: D.Dirichlet(hy.ones(2)).log_prob(hy.ones(1)), "shape ends in"),
        (lambda D: D.MultivariateNormal(hy.zeros(2), hy.ones(2, 2)), "positive definite"),
        (lambda D: D.kl_divergence(D.Normal(0, 1), D.Poisson(1)), "no formula"),
    ],
)
def test_bad_arguments_are_refused(action, message):
    with pytest.raises(hy.Error, match=message):
        action(distributions)


def test_a_policy_draws_and_learns_the_same_under_jit():
    def run(wrap):
        hy.manual_seed(0)
        model = hy.nn.Linear(4, 3)
        optimizer = hy.optim.SGD(model.parameters(), 0.1)

        def step(x):
            choice, move = distributions.Categorical(logits=model(x)), distributions.Normal(model(x), 0.5)
            optimizer.zero_grad()
            loss = choice.log_prob(choice.sample()).mean() + choice.entropy().mean() + move.rsample().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = wrap(step)
        return hy.stack([step(hy.randn(5, 4)) for _ in range(6)])

    assert_close(run(hy.jit), run(lambda step: step), 1e-4)
