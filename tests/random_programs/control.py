"""Lines with branches, loops and sizes from data. The inside of a branch or a loop is made of other lines."""

from functools import partial

import torch

from tests.random_programs import lines

_TRIES, _MAX_DEPTH = 6, 2


def names_for(lib, is_exact):
    """What such lines call. PyTorch's side is plain Python, which also refuses what a compiled program would."""
    if lib is not torch:
        return {"cond": lib.cond, "while_loop": lib.while_loop, "edited": _edited}
    return {"cond": partial(_cond, is_exact), "while_loop": partial(_while_loop, is_exact), "edited": _edited}


def _edited(line, names, x):
    """A clone of `x` after a write to it."""
    exec(line, names := {**names, "t": x.clone()})
    return names["t"]


def _require_alike(is_exact, first, second):
    for a, b in zip(first, second, strict=True):
        if (a.dtype, a.ndim) != (b.dtype, b.ndim) or not (is_exact(a) and is_exact(b)):
            raise ValueError("not alike")


def _own(x):
    return x.clone(memory_format=torch.contiguous_format)


def _cond(is_exact, test, then, otherwise, operands):
    results = then(*operands), otherwise(*operands)
    _require_alike(is_exact, *results)
    return tuple(map(_own, results[not test]))


def _while_loop(is_exact, test, body, carried):
    _require_alike(is_exact, carried, body(*carried))
    while test(*carried):
        _require_alike(is_exact, carried, carried := body(*carried))
    return tuple(map(_own, carried))


def _mask(rng, x):
    return rng.choice([f"({x} > 0)", f"({x} > 0)", f"({x} < 2)", f"({x} != 0)", f"({x} == 1)", f"({x} > 99)"])


def _test(rng, x):
    size = f"{x}.shape[{lines.axis(rng, x)}]"
    tests = [f"({x}.sum() > {rng.randrange(3)})", f"{_mask(rng, x)}.any()", f"({_mask(rng, x)}.sum() % 2 == 0)"]
    return rng.choice([*tests, *tests, f"({size} > 2)", f"({size} % 3 == 1)", f"({x}.numel() < 9)"])


def selection(rng, x, y, _=None):
    a, mask = lines.axis(rng, x), _mask(rng, rng.choice([x, x, y]))
    along = f"({x}.transpose(0, {a}).unsqueeze(-1).flatten(1).sum(1) > 0)"
    both = "return_inverse=True, return_counts=True"
    return rng.choice(
        [
            *[f"{x}[{mask}]", f"{x}[{':, ' * (a % (x.rank or 1))}{along}]"] * 2,
            f"{x}.masked_select({mask})",
            f"{x}.nonzero()",
            f"{x}.nonzero(as_tuple=True)[{a}]",
            f"lib.where({mask})[0]",
            f"{x}.detach().unique()",
            f"{x}.detach().unique({both})[{rng.randrange(3)}]",
            f"{x}.detach().unique({both}, dim={a})[{rng.randrange(3)}]",
            f"{x}.repeat_interleave({along} * 2, {a})",
        ]
    )


def _write(rng, x, y, _):
    line = lines.write(rng, x._replace(name="t"), y._replace(name="u", memory=None))
    return f"edited({line!r}, dict(lib=lib, u={y}), {x})"


def _inside(rng, x, y, describe, depth):
    """An expression of the rank and type of `x`, or else `x`."""
    plain = [lines.view, lines.view_or_copy, lines.pointwise, lines.pointwise, lines.reduction, lines.rearrangement]
    nested = [partial(kind, depth=depth + 1) for kind in (branch, loop) if depth < _MAX_DEPTH]
    for _ in range(_TRIES):
        value = x
        for _ in range(rng.choice([1, 2, 2, 3])):
            kind = rng.choice([*plain, lines.product, selection, _write, _write, *nested])
            text = kind(rng, value, y) if kind in (*plain, lines.product) else kind(rng, value, y, describe)
            value = (len(text) < 900 and describe(f"({text})")) or value
        if value is not x and value.rank == x.rank:
            return value.name if value.dtype == x.dtype else f"{value}.abs().to(lib.{x.dtype})"
    return x.name


def _named(x, name, describe):
    """A variable for a function's parameter, and how to describe expressions of it."""
    return x._replace(name=name), lambda text: _renamed(describe(f"(lambda {name}: {text})({x})"), text)


def _renamed(variable, name):
    return variable and variable._replace(name=name)


def branch(rng, x, y, describe, depth=0):
    a, inner = _named(x, f"a{depth}", describe)
    sides = [f"lambda {a}: ({_inside(rng, a, y, inner, depth)}, {rng.choice([y, f'{y}.flip(0)'])})" for _ in range(2)]
    return f"cond({_test(rng, rng.choice([x, y]))}, {', '.join(sides)}, ({x},))[{rng.choice([0, 0, 0, 1])}]"


def loop(rng, x, y, describe, depth=0):
    """It carries a count, a value, and the value of the turn before."""
    (a, inner), count, before = _named(x, f"a{depth}", describe), f"i{depth}", f"b{depth}"
    test = f"({count} < {rng.randrange(1, 4)})" + rng.choice(["", f" & {_test(rng, a)}"])
    new = _inside(rng, a, y, inner, depth)
    body = rng.choice([f"{new}, {a}", f"{new}, {a}", f"{before}, {new}", f"{new}, {before}"])
    head = f"lambda {count}, {a}, {before}:"
    carried = f"(lib.tensor(0), {x}, {x})"
    return f"while_loop({head} {test}, {head} ({count} + 1, {body}), {carried})[{rng.choice([0, 1, 1, 1, 2])}]"


KINDS = [selection] * 6 + [branch] * 4 + [loop] * 4
