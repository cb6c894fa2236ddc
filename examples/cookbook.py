"""Fourteen small recipes. Each checks its result, and is then compiled and compared with eager execution.

    python examples/cookbook.py [RECIPE ...]

All data here is synthetic.
"""

import itertools
import math
import sys

import hybrid as hy
from hybrid import nn
from hybrid.nn import functional as F

RECIPES = {}


def recipe(function):
    """A recipe gives its model, example inputs, and a line about the result."""
    RECIPES[function.__name__] = function
    return function


def minimize(loss, parameters, steps=300, lr=0.02):
    optimizer = hy.optim.Adam(parameters, lr)
    schedule = hy.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @hy.jit
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    for _ in range(steps):
        step()
        schedule.step()


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def share(hits):
    return hits.float().mean().item()


@recipe
def celsius_to_fahrenheit():
    celsius, model = hy.linspace(-40, 60, 21).unsqueeze(1), nn.Linear(1, 1)
    minimize(lambda: F.mse_loss(model(celsius), celsius * 1.8 + 32), model.parameters(), lr=1.0)
    boiling = model(hy.tensor([100.0])).item()
    assert abs(boiling - 212) < 0.1
    return model, [celsius], f"100 °C is {boiling:.1f} °F"


@recipe
def xor():
    x, y, model = hy.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), hy.tensor([[0.0], [1], [1], [0]]), mlp(2, 8, 1)
    minimize(lambda: F.binary_cross_entropy_with_logits(model(x), y), model.parameters(), lr=0.1)
    assert (model(x) > 0).equal(y > 0)
    return model, [x], f"outputs {model(x).sigmoid().round().flatten().tolist()}"


@recipe
def rosenbrock():
    def height(point):
        return (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2

    point = hy.tensor([-1.2, 1.0], requires_grad=True)
    minimize(lambda: height(point), [point], steps=3000, lr=0.1)
    assert (point - 1).abs().max() < 0.01
    return height, [hy.tensor([0.5, 2.0])], "minimum at ({:.3f}, {:.3f})".format(*point.tolist())


@recipe
def sobel_filter():
    across = hy.outer(hy.tensor([1.0, 2, 1]), hy.tensor([-1.0, 0, 1]))
    kernels = hy.stack([across, across.T]).unsqueeze(1)

    def edges(image):
        return F.conv2d(image, kernels).norm(dim=1)

    image = F.pad(hy.ones(1, 1, 8, 8), (4, 4, 4, 4))
    middle = edges(image)[0, 7].tolist()
    assert middle == [0, 0, 4, 4, 0, 0, 0, 0, 0, 0, 4, 4, 0, 0]
    return edges, [image], f"across a square: {middle}"


@recipe
def portfolio_covariance():
    def covariance(returns):
        centred = returns - returns.mean(0)
        return centred.T @ centred / (returns.shape[0] - 1)

    returns = hy.randn(1000, 1) * 0.5 + hy.randn(1000, 4) * hy.tensor([0.5, 1, 1.5, 2])
    matrix, logits = covariance(returns), hy.zeros(4, requires_grad=True)
    minimize(lambda: logits.softmax(0) @ matrix @ logits.softmax(0), [logits], lr=0.2)
    exact = hy.linalg.inv(matrix).sum(1)
    assert hy.allclose(logits.softmax(0), exact / exact.sum(), atol=0.01)
    return covariance, [returns], f"weights of least variance {[round(w, 2) for w in logits.softmax(0).tolist()]}"


@recipe
def n_body():
    def pull(positions):
        gaps = positions.unsqueeze(0) - positions.unsqueeze(1)
        return (gaps * (gaps.square().sum(2, True) + 0.1) ** -1.5).sum(1)

    def leapfrog(positions, velocities, dt=0.005):
        velocities = velocities + pull(positions) * dt / 2
        positions = positions + velocities * dt
        return positions, velocities + pull(positions) * dt / 2

    def energy(positions, velocities):
        closeness = ((positions.unsqueeze(0) - positions.unsqueeze(1)).square().sum(2) + 0.1).rsqrt()
        return velocities.square().sum() / 2 - closeness.triu(1).sum()

    state = start = hy.randn(16, 3), hy.randn(16, 3)
    for _ in range(100):
        state = leapfrog(*state)
    drift = abs(energy(*state) / energy(*start) - 1).item()
    assert drift < 1e-3 and (state[0] - start[0]).norm() > 1
    return leapfrog, start, f"energy drifts by {drift:.0e} in 100 steps"


def numbered(sentences):
    """Sentences as rows of word numbers, padded in front with 0."""
    words = ["", *sorted({word for sentence in sentences for word in sentence.split()})]
    rows = [[words.index(word) for word in sentence.split()] for sentence in sentences]
    return hy.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows]), len(words)


def held_out_accuracy(model, x, y, **options):
    """Trains a classifier on four fifths of the samples, and tests it on the rest."""
    seen, unseen = hy.randperm(len(x)).split(len(x) * 4 // 5)[:2]
    minimize(lambda: F.cross_entropy(model(x[seen]), y[seen]), model.parameters(), **options)
    return share(model(x[unseen]).argmax(1) == y[unseen])


@recipe
def intent_classifier():
    intents = [
        ["play some music", "put on a song", "play the next song"],
        ["set an alarm", "wake me up", "set a timer"],
        ["check the weather", "look for rain", "read the forecast"],
    ]
    frames = itertools.product(["", "please", "could you"], ["", "now", "for me", "at six"], enumerate(intents))
    samples = [(f"{a} {phrase} {b}", intent) for a, b, (intent, phrases) in frames for phrase in phrases]
    (x, words), y = numbered([text for text, _ in samples]), hy.tensor([intent for _, intent in samples])

    class BagOfWords(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(words, 16, padding_idx=0), nn.Linear(16, len(intents))

        def forward(self, x):
            return self.head(self.words(x).sum(1) / (x != 0).sum(1, True))

    accuracy = held_out_accuracy(model := BagOfWords(), x, y)
    assert accuracy > 0.95
    return model, [x], f"{accuracy:.0%} of unseen requests"


class LastState(nn.Module):
    def __init__(self, recurrent, outputs):
        super().__init__()
        self.recurrent, self.head = recurrent, nn.Linear(recurrent.hidden_size, outputs)

    def forward(self, x):
        return self.head(self.recurrent(x)[0][:, -1])


@recipe
def sentiment():
    """A "not" turns the meaning round, which a bag of words cannot learn."""
    moods = {"good": 1, "great": 1, "lovely": 1, "bad": 0, "dull": 0, "awful": 0}
    parts = list(itertools.product(["film", "food", "room", "trip"], ["", "not"], ["", "very", "really"], moods))
    x, words = numbered(["the {} was {} {} {}".format(*each) for each in parts])
    y = hy.tensor([moods[word] ^ bool(negation) for _, negation, _, word in parts])
    model = nn.Sequential(nn.Embedding(words, 8), LastState(nn.GRU(8, 16, batch_first=True), 2))
    accuracy = held_out_accuracy(model, x, y)
    assert accuracy > 0.95
    return model, [x], f"{accuracy:.0%} of unseen reviews"


@recipe
def q_network():
    """Q-learning from random moves on a 4x4 grid, with a reward in the far corner."""
    model, moves = mlp(16, 32, 4), hy.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])

    def seen(cells):
        return F.one_hot(cells[:, 0] * 4 + cells[:, 1], 16).float()

    def loss():
        cells, actions = hy.randint(4, (64, 2)), hy.randint(4, (64,))
        after = (cells + moves[actions]).clamp(0, 3)
        with hy.no_grad():
            target = hy.where((after == 3).all(1), 1.0, 0.8 * model(seen(after)).amax(1))
        return F.huber_loss(model(seen(cells)).gather(1, actions.unsqueeze(1)).squeeze(1), target)

    minimize(loss, model.parameters(), steps=600)
    cell = hy.tensor([[0, 0]])
    for _ in range(6):
        cell = cell + moves[model(seen(cell)).argmax(1)]
    assert cell.tolist() == [[3, 3]]
    return model, [seen(cell)], "reaches the goal in 6 moves, the fewest possible"


@recipe
def forecasting():
    time = hy.arange(400.0)
    windows = ((time * 0.4).sin() + 0.5 * (time * 0.13).sin() + 0.02 * hy.randn(400)).unfold(0, 13, 1)
    x, y, model = windows[:, :-1, None], windows[:, -1:], LastState(nn.LSTM(1, 16, batch_first=True), 1)
    minimize(lambda: F.mse_loss(model(x[:300]), y[:300]), model.parameters())
    error, naive = F.l1_loss(model(x[300:]), y[300:]), F.l1_loss(x[300:, -1], y[300:])
    assert error < naive / 4
    return model, [x], f"error {error:.3f} on the future, against {naive:.3f} for repeating the last value"


@recipe
def autoencoder():
    x, model = (hy.randn(600, 2) @ hy.randn(2, 12) / 2).tanh(), nn.Sequential(mlp(12, 24, 2), mlp(2, 24, 12))
    minimize(lambda: F.mse_loss(model(x[:500]), x[:500]), model.parameters(), steps=600)
    lost = F.mse_loss(model(x[500:]), x[500:]) / x.var()
    assert lost < 0.02
    return model, [x], f"2 numbers keep {1 - lost:.1%} of the variance of 12"


@recipe
def siamese_network():
    centres, tower = hy.randn(6, 10), mlp(10, 32, 4)

    def pairs(count):
        first, alike = hy.randint(6, (count,)), hy.rand(count) < 0.5
        second = hy.where(alike, first, (first + hy.randint(1, 6, (count,))) % 6)
        return *(centres[kind] + 0.4 * hy.randn(count, 10) for kind in (first, second)), alike

    def distance(a, b):
        return F.pairwise_distance(tower(a), tower(b))

    def contrastive():
        a, b, alike = pairs(64)
        return hy.where(alike, distance(a, b), (1 - distance(a, b)).relu()).square().mean()

    minimize(contrastive, tower.parameters())
    a, b, alike = pairs(500)
    accuracy = share((distance(a, b) < 0.5) == alike)
    assert accuracy > 0.95
    return distance, [a, b], f"{accuracy:.0%} of unseen pairs"


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@recipe
def residual_mlp():
    """Two spirals that wind round each other."""
    radius, arm = hy.rand(500) * 0.9 + 0.1, hy.randint(2, (500,))
    angle = (3 * radius + arm) * math.pi
    x = hy.stack([angle.cos(), angle.sin()], 1) * radius.unsqueeze(1) + 0.02 * hy.randn(500, 2)
    blocks = (Residual(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(3))
    accuracy = held_out_accuracy(model := nn.Sequential(nn.Linear(2, 32), *blocks, nn.Linear(32, 2)), x, arm, lr=0.01)
    assert accuracy > 0.95
    return model, [x], f"{accuracy:.0%} of unseen points"


@recipe
def recommender():
    ratings = (hy.randn(40, 3) @ hy.randn(3, 30)).flatten()
    known, hidden = hy.randperm(40 * 30).split(800)
    tables = nn.ModuleList([nn.Embedding(40, 4), nn.Embedding(30, 4)])
    tables.apply(lambda module: module is tables or nn.init.normal_(module.weight, std=0.1))

    def predict(user, item):
        return (tables[0](user) * tables[1](item)).sum(1)

    def error(cells):
        return F.mse_loss(predict(cells // 30, cells % 30), ratings[cells])

    minimize(lambda: error(known), tables.parameters(), lr=0.05)
    assert error(hidden) < 0.05 * ratings.var()
    return predict, [hidden // 30, hidden % 30], f"error {error(hidden).sqrt():.3f} on hidden ratings"


def cook(name):
    hy.manual_seed(0)
    model, inputs, summary = RECIPES[name]()
    program = hy.compile(model, *inputs)
    results = [each if isinstance(each, tuple) else (each,) for each in (program(*inputs), model(*inputs))]
    assert all(hy.allclose(*pair, rtol=1e-4, atol=1e-4) for pair in zip(*results, strict=True))
    print(f"{name}: {summary}; compiled, it agrees")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(RECIPES):
        sys.exit(f"the recipes are: {', '.join(RECIPES)}")
    for name in sys.argv[1:] or RECIPES:
        cook(name)
