"""A graph's module has the original's gradients, where those are not the forward computation's, or refuses."""

import copy

import pytest
import torch

import hybrid as hy
from hybrid import nn
from tests.peers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")
SOURCES = ["hybrid", *(pytest.param(each, marks=pytest.mark.slow) for each in ("module", "exported", "rewritten"))]
IDS = torch.tensor([[0, 1, 4], [4, 2, 1]])


def model_of(lib, function, **embedding):
    class Model(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.a, self.b = lib.nn.Embedding(5, 3, **embedding), lib.nn.Linear(3, 3), lib.nn.Linear(3, 3)

        def forward(self, ids):
            return function(lib, self, self.words(ids))

    return Model()


def both(source, function, **embedding):
    """The module of a graph, and PyTorch's model."""
    if source == "rewritten":  # a write through a view has PyTorch decompose the graph

        def function(lib, self, x, inner=function):
            y = inner(lib, self, x) * 1
            y[0] += 1
            return y

    torch.manual_seed(0)
    theirs = model_of(torch, function, **embedding)
    torch.nn.init.normal_(theirs.words.weight)
    if source == "hybrid":
        ours = model_of(hy, function, **embedding)
        ours.load_state_dict({name: each.numpy() for name, each in theirs.state_dict().items()})
        graph = hy.trace(ours, IDS.numpy(), dynamic=[{0: "batch"}])
    elif source == "exported":
        before = str((program := torch.export.export(theirs, (IDS,))).graph)
        graph = hy.trace(program)
        assert str(program.graph) == before
    else:
        graph = hy.trace(theirs, IDS, dynamic=[{0: "batch"}])
    assert not {"detach", "untrainable"} & {node.op for node in graph.all_nodes()}
    return nn.GraphModule(graph), theirs


def assert_same_gradients(ours, theirs):
    ours(hy.tensor(IDS.numpy())).sin().sum().backward(), theirs(IDS).sin().sum().backward()
    for name, mine in ours.named_parameters():
        expected = theirs.get_parameter(name).grad
        assert (mine.grad is None) == (expected is None), name
        if expected is not None:
            assert_close(mine.grad, expected, 1e-5)


def stopping(lib, self, x):
    y = self.a(x)
    with lib.no_grad():
        teacher, view = self.b(y), y[..., :1]
        teacher *= 2
    rounded = y + (y.round() - y).detach()
    return rounded * teacher + y * y.detach().mT.mT + view * self.a.bias.detach()


@pytest.mark.parametrize("source", SOURCES)
def test_detach_no_grad_and_padding_stop_the_gradient(source):
    ours, theirs = both(source, stopping, padding_idx=-1, scale_grad_by_freq=True)
    again, twin = nn.GraphModule(hy.trace(ours, IDS.numpy())), copy.deepcopy(theirs)
    assert_same_gradients(ours, theirs)
    assert_same_gradients(again, twin)
    assert ours.b.weight.grad is None and not ours.words.weight.grad[4].any()


@pytest.mark.parametrize("source", SOURCES[:2])
def test_a_new_module_stays_behind_a_stop(source):
    ours, _ = both(source, lambda lib, self, x: self.b(self.a(x).data))
    ours.b = nn.Linear(3, 2)
    ours(IDS.numpy()).sum().backward()
    assert ours.a.weight.grad is None and ours.b.weight.grad is not None


def awkward(lib, self, x):
    y = self.a(x)
    tied, nothing = lib.cat([y, self.b(x) * 0 + y.detach()], -1).unflatten(-1, (2, 3)), y * 0
    pooled = lib.nn.functional.max_pool2d(tied, (2, 1)).squeeze(2)
    return pooled + nothing.norm(dim=-1, keepdim=True) + lib.lgamma(y.abs() + 1) + (y - y.detach()).clamp(min=0)


@pytest.mark.parametrize("source", SOURCES[:2])
def test_ties_and_steep_places_have_pytorchs_gradients(source):
    assert_same_gradients(*both(source, awkward))


def test_a_stop_in_a_branch():
    def branching(lib, self, x):
        first, second = lambda: self.a(x.detach()) * x, lambda: self.b(x)
        return first() if lib is torch else hy.cond(x.abs().sum() > 0, first, second)

    assert_same_gradients(*both("hybrid", branching))


def signs(lib, self, x):
    class Sign(lib.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x > 0).float())
        backward = staticmethod(lambda ctx, gradient: gradient)

    return self.b(Sign.apply(self.a(x)))


def clipping(lib, self, x):
    y = self.a(x)
    y.detach().clamp_(-1, 1)
    return self.b(y)


@pytest.mark.parametrize(
    ("source", "function", "cause"),
    [
        pytest.param(source, *case, marks=() if source == "hybrid" else pytest.mark.slow)
        for source in ("hybrid", "module", "rewritten")
        for case in (
            (signs, "custom function Sign"),
            (clipping, "a write in place"),
        )
    ],
)
def test_a_gradient_that_no_graph_holds_is_refused_until_it_is_not_needed(source, function, cause):
    ours, theirs = both(source, function)
    with pytest.raises(hy.UnsupportedError, match=rf"test_graph_gradients\.py:\d+.*{cause}"):
        ours(IDS.numpy())
    with hy.no_grad():
        assert_close(ours(IDS.numpy()), theirs(IDS), 1e-5)
    for each in (ours.words, ours.a, theirs.words, theirs.a):
        each.requires_grad_(False)
    assert_same_gradients(ours, theirs)
