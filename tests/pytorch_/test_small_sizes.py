"""Export takes every dynamic size to be at least 2. A program is right at 0 and 1 too, or says that it cannot be."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import hybrid as hy
from tests.pytorch_.test_importing import Function

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def refusing(x):
    if len(x.shape) != 2 or x.shape[0] <= 0:
        raise ValueError
    return x + 1


def without_effect(x):
    with torch.no_grad():
        doubled = x.data * 2
    return doubled.sum(1, keepdim=x.shape[1] > 1 and x.dtype == torch.float64)


# Each with the sizes that its program must refuse.
CASES = {
    "one": (lambda x: x * 2 if x.shape[0] == 1 else x * 3, lambda rows, _: rows == 1),
    "several": (lambda x: x - 1 if x.size(1) > 1 else x, lambda _, columns: columns < 2),
    "empty": (lambda x: x + 1 if x.numel() else x[None], lambda rows, columns: rows * columns == 0),
    "a float": (lambda x: -x if x.shape[0] / 2 < 0.75 else x + 1, lambda rows, _: rows < 2),
    "both": (lambda x: -x if (x.shape[0] == 1) & (x.shape[1] == 1) else x + 1, lambda *sizes: sizes == (1, 1)),
    "a shape": (lambda x: -x if x.shape[0] == x.shape[1] else x + 1, lambda rows, columns: rows == columns),
    "a result": (lambda x: (x + 1, "one" if x.shape[1] == 1 else "many"), lambda _, columns: columns == 1),
    "an error": (refusing, lambda rows, _: rows == 0),
    "an idle view": (
        lambda x: x + (x[:1].expand(x.shape[0], -1) if x.shape[0] > 1 else x[:1]),
        lambda rows, _: rows == 0,
    ),
    "no effect": (without_effect, lambda *_: False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_branch_on_a_small_size_is_never_passed_over(name):
    function, is_refused = CASES[name]
    program = hy.compile(Function(function), torch.ones(4, 5), dynamic=[{0: "rows", 1: "columns"}])
    for sizes in itertools.product((0, 1, 3), (0, 1, 2)):
        x = torch.randn(sizes)
        if is_refused(*sizes):
            with pytest.raises(hy.ShapeError, match=r"exported for|another branch for .* at test_small_sizes\.py:\d"):
                program(x)
        else:
            assert_close(*(each[0] if name == "a result" else each for each in (program(x), function(x))))


@pytest.mark.parametrize(
    ("test", "exported"),
    [
        (lambda rows, columns: rows != 5 * columns, True),
        (lambda rows, columns: rows != 5 * columns, False),
        (lambda rows, columns: rows <= 3 * columns, True),
        (lambda rows, columns: (rows // 2) * columns != rows // 2, False),
        (lambda rows, columns: (rows == 5) & (columns == 1), False),
    ],
)
def test_a_branch_on_two_sizes_is_checked_where_one_of_them_is_1(test, exported):
    model, x = Function(lambda x: x * 2 if test(*x.shape) else x * 3), torch.ones(4, 7)
    if exported:
        model = torch.export.export(model, (x,), dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)])
    program = hy.compile(model, x, dynamic=[{0: "rows", 1: "columns"}])
    assert program(torch.ones(6, 3))[0, 0] == (2 if test(6, 3) else 3)
    with pytest.raises(hy.ShapeError, match=r"exported for|another branch"):
        program(torch.ones(5, 1))
