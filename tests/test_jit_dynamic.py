"""`jit` with sizes that vary: few compilations, and eager mode's results whatever Python makes of a size."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F
from tests.peers import assert_close, flattened

WORDS, WIDTH = 11, 8


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(hy.randn(16, WIDTH))
        self.mix, self.norm, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        self.register_buffer("shown", hy.ones(16, 16).tril())

    def forward(self, tokens):
        batch, length = tokens.shape
        x = F.dropout(self.words(tokens) + self.places[:length], 0.2)
        q, k, v = (each.view(batch, length, 2, -1).transpose(1, 2) for each in self.mix(self.norm(x)).chunk(3, 2))
        scores = (q @ k.mT).masked_fill(self.shown[:length, :length] == 0, -np.inf)
        mixed = F.dropout(scores.softmax(-1), 0.2) @ v + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + mixed.transpose(1, 2).reshape(batch, length, WIDTH))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(2 * WIDTH, WORDS)
        self.layer = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.layer(self.words(tokens))[0])


def language_step(kind):
    model = kind()
    optimizer = hy.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(tokens):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1]).view(-1, WORDS), tokens[:, 1:].reshape(-1))
        loss.backward()
        optimizer.step()
        return loss, model.words.weight.detach().clone()

    return step


def image_step():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 3, 2, 1)
    model = nn.Sequential(*layers)

    def step(images):
        return hy.autograd.grad(model(images).mean((2, 3)).square().mean(), model[0].weight), model[1].running_var + 0

    return step


def tokens(*shape):
    return hy.randint(WORDS, shape)


def compared(make, draw, shapes, **options):
    """The compiled step, once it has given eager mode's results for arguments of these shapes."""
    results = []
    for wrap in (lambda function: function, lambda function: hy.jit(function, **options)):
        hy.manual_seed(0)
        step = wrap(make())
        results.append(flattened([step(draw(*shape)) for shape in shapes]))
    for pair in zip(*results, strict=True):
        assert_close(*pair, 1e-4)
    return step


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Transformer, Recurrent])
@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), ([{0: "batch", 1: "length"}], 1)])
def test_lengths_and_batches_share_a_program(kind, dynamic, compilations):
    shapes = [(8, 9), (3, 6), (4, 17), (2, 3), (5, 6), *[(3, 12)] * 5, (8, 9)]  # at first, both equal the width
    step = compared(lambda: language_step(kind), tokens, shapes, dynamic=dynamic)
    assert len(step.programs) == compilations and step.traces < len(shapes)


@pytest.mark.slow
def test_images_of_many_sizes_share_a_program():
    step = compared(image_step, hy.randn, [(2, 3, 8, 12), (5, 3, 12, 16), (4, 3, 16, 8), (2, 3, 20, 20)])
    assert len(step.programs) == 2


@pytest.mark.slow
def test_kernels_stay_fixed_when_all_sizes_are_declared():
    def make():
        model = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.AvgPool2d(3, 2))
        return lambda x: hy.autograd.grad(model(x.clone().requires_grad_()).square().mean(), list(model.parameters()))

    step = compared(make, hy.randn, [(3, 4, 7, 6), (5, 4, 7, 6)], dynamic=True)
    assert len(step.programs) <= 2 and all(reason.endswith("with dynamic sizes") for reason in step.reasons)


def scaled_rows(x):
    return (x[1:] * hy.tensor(np.arange(len(x) - 1, dtype=np.float32))[:, None]).view(-1) / len(x) ** 0.5, x[-1] * 2


@pytest.mark.parametrize(("dynamic", "compilations"), [(None, 2), (False, 4)])
def test_python_sees_real_sizes(dynamic, compilations):
    step = compared(lambda: scaled_rows, hy.randn, [(4, 3), (6, 3), (3, 3), (9, 3)], dynamic=dynamic)
    assert len(step.programs) == compilations


def test_declared_sizes_compile_once():
    step = compared(lambda: lambda x: x.mean(0) / len(x), hy.randn, [(3, 3), (6, 3), (9, 3)], dynamic=[{0: "n"}])
    assert list(step.reasons) == ["first call with (float32[3, 3]); with dynamic sizes"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) > 6 else x + 2,
        lambda x: x * (3 if len(x) > 6 else 2),
        lambda x: x[: 2 if len(x) > 6 else None] + 1,
        lambda x: x.view(2, -1).sum(0) if len(x) > 6 else x.view(-1, 2).sum(0),
        pytest.param(lambda x: sum(row * number for number, row in enumerate(x)), marks=pytest.mark.slow),
        lambda x: x.mul_(2)[:1] * len(x),
    ],
)
def test_comparisons_of_sizes_are_guards(function):
    compared(lambda: function, hy.randn, [(4, 2), (6, 2), (5, 2), (8, 2), (1, 2)], dynamic=True)


@pytest.mark.slow
def test_sizes_from_data_become_dynamic():
    step = compared(lambda: lambda x: x[x > 0].square().mean(), hy.randn, [(60,)] * 12, recompile_limit=4)
    assert len(step.programs) <= 4


def test_a_size_that_cannot_be_dynamic_is_named():
    def blurred(kernel):
        return F.conv1d(hy.arange(9.0).view(1, 1, 9), kernel)

    step = compared(lambda: blurred, hy.randn, [(1, 1, 2), (1, 1, 3), (1, 1, 4)])
    assert "cannot be dynamic: conv: expected a weight of fixed shape" in step.reasons[-1]


def test_empty_tensors_keep_fixed_sizes():
    step = compared(lambda: lambda x: x.scatter(0, x.argsort(0), x * 2), hy.randn, [(3, 0), (5, 0)])
    assert step.reasons[-1].endswith("it has a tensor without elements")


def test_a_bad_size_raises_as_in_eager_mode():
    step = hy.jit(lambda x, y, gain: (x + y) * gain, dynamic=[{0: "n"}, {0: "n"}, None])
    assert step(hy.ones(2), hy.ones(2), 3).tolist() == [6, 6]
    with pytest.raises(hy.ShapeError, match=r"cannot broadcast shapes \[3\] and \[4\]"):
        step(hy.ones(3), hy.ones(4), 3)


@pytest.mark.parametrize(
    ("dynamic", "error"), [("n", hy.ArgumentError), ([None, None], hy.ArgumentError), ([{1: "n"}], hy.ShapeError)]
)
def test_bad_declarations_are_refused(dynamic, error):
    with pytest.raises(error, match="dynamic"):
        hy.jit(hy.exp, dynamic=dynamic)(hy.ones(2))


def test_many_sizes_do_not_push_out_the_first_program():
    step = hy.jit(lambda x: x + 1)
    for size in range(2, 100):
        step(hy.ones(size))
    assert len(step.programs) == 2
