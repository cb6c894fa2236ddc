"""The lines that programs are made of. Each function spells one at random, and PyTorch decides whether it is valid."""

from typing import NamedTuple

DTYPES = ["float32"] * 6 + ["int64", "int64", "bool", "bool"]
DTYPES += ["float64", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]


class Variable(NamedTuple):
    name: str
    shape: tuple  # None stands for a dynamic size
    dtype: str
    memory: int  # the same for tensors that share elements
    writable: bool

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


def axis(rng, x):
    return rng.randrange(-x.rank or -1, x.rank or 1)


def fixed_axis(rng, x):
    """One whose size Python may know; or else one that does not exist."""
    return rng.choice([at for at, size in enumerate(x.shape) if size is not None] or [9])


def number(rng, x):
    if x.dtype == "bool":
        return rng.choice([True, False])
    return rng.choice([0, 1, 2, 3] + [-1, -2] * ("uint" not in x.dtype) + [0.5, -1.5] * ("float" in x.dtype))


def basic_entry(rng, size):
    if size != 0 and rng.random() < 0.3:
        return str(rng.randrange(-(size or 2), size or 2))
    return rng.choice([":", ":", "1:", ":-1", "::2", "1::2", ":2", "-2:", "1:3", ":1", "2:2"])


def basic_key(rng, x):
    entries = [basic_entry(rng, size) for size in x.shape[: rng.randrange(x.rank + 1)]]
    if not entries or rng.random() < 0.25:
        entries.insert(rng.randrange(len(entries) + 1), rng.choice(["None", "None", "..."][: 2 + (not entries)]))
    return ", ".join(entries)


def picking_key(rng, x):
    """Positions are distinct, since a write to one twice has no defined result."""
    entries = [rng.choice([":", ":", basic_entry(rng, size)]) for size in x.shape]
    for at in rng.sample(range(x.rank), min(x.rank, rng.choice([1, 1, 2]))):
        picks = ["[]", "[0]", "[-1]", "lib.tensor(0)", "[1, 0]", "lib.tensor([[0], [1]])"]
        entries[at] = rng.choice(picks[: {0: 1, 1: 4}.get(x.shape[at])])
    if not entries or rng.random() < 0.2:
        entries.insert(rng.randrange(len(entries) + 1), rng.choice(["True", "True", "False"]))
    return ", ".join(entries) + ","


def positions(rng, x, dim):
    """An index for `gather` or `scatter` that comes from the data, and has no position twice in a row."""
    return f"{x}.float().argsort(dim={dim}, descending={rng.random() < 0.5}, stable=True)"


def view(rng, x, _):
    a, b = axis(rng, x), axis(rng, x)
    return rng.choice(
        [
            *[f"{x}[{basic_key(rng, x)}]"] * 4,
            *[f"{x}.transpose({a}, {b})", f"{x}.permute({tuple(rng.sample(range(x.rank), x.rank))})"] * 2,
            f"{x}.permute(0, 3, 1, 2)",
            f"{x}.movedim({a}, {b})",
            f"{x}.unsqueeze({a})",
            f"{x}.squeeze({fixed_axis(rng, x)})",
            f"{x}.diagonal({rng.choice([0, 0, 1, -1])}, {a}, {b})",
            f"lib.einsum('{rng.choice(['ii->i', '...ii->...i', 'ij->ji', 'i...->...i'])}', {x})",
            f"{x}.narrow({a}, {rng.randrange(2)}, {rng.randrange(3)})",
            f"{x}.unflatten({fixed_axis(rng, x)}, (2, -1))",
            f"{x}.chunk(2, {fixed_axis(rng, x)})[-1]",
            f"{x}.unbind({fixed_axis(rng, x)})[0]",
            f"{x}.view(-1)",
            f"{x}.detach()",
            f"+{x}",
        ]
    )


def view_or_copy(rng, x, _):
    return rng.choice(
        [
            f"{x}.flatten()",
            f"{x}.flatten(1)",
            f"{x}.flatten(0, {axis(rng, x)})",
            f"{x}.reshape(-1)",
            f"{x}.reshape({x}.shape[::-1])",
            f"{x}.contiguous()",
            f"{x}.to(lib.{x.dtype})",
        ]
    )


def overlapping_view(rng, x, _):
    return rng.choice([f"{x}.expand(2, *{x}.shape)", f"{x}.unfold({axis(rng, x)}, 2, {rng.choice([1, 2])})"])


def pointwise(rng, x, y):
    other, dtype = rng.choice([y, y, number(rng, x)]), rng.choice(DTYPES)
    signless = f"{x}.abs()" if "uint" in dtype and "float" in x.dtype else x  # a negative one has no defined result
    return rng.choice(
        [
            *[f"{x} {rng.choice(['+', '-', '*'])} {other}"] * 4,
            f"{other} {rng.choice(['+', '-', '*'])} {x}",
            f"{x} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {other}",
            f"{x} {rng.choice(['&', '|', '^'])} {other}",
            f"{x}.detach() {rng.choice(['//', '%'])} {rng.choice([2, 3, f'({y}.detach().abs() + 1)'])}",
            f"lib.{rng.choice(['maximum', 'minimum', 'logical_and'])}({x}, {y})",
            f"{x}.{rng.choice(['abs', 'neg', 'relu', 'sign', 'floor', 'ceil', 'round', 'square', 'clone'])}()",
            f"lib.where({y} > 0, {x}, {other})",
            f"{x}.masked_fill({y} > 0, {number(rng, x)})",
            f"{x}.clamp(0, 2)",
            f"F.{rng.choice(['relu6', 'hardtanh'])}({x})",
            f"F.leaky_relu({x}, 0.5)",
            *[f"{signless}.to(lib.{dtype})"] * 2,
            f"lib.{rng.choice(['zeros_like', 'ones_like'])}({x})",
            f"{x} + {x}.shape[{axis(rng, x)}]",
        ]
    )


def reduction(rng, x, _):
    a, keep = axis(rng, x), rng.random() < 0.5
    return rng.choice(
        [
            f"{x}.{rng.choice(['sum', 'sum', 'amax', 'amin', 'argmax', 'argmin'])}({a}, {keep})",
            f"({x} > 0).{rng.choice(['any', 'all'])}({a}, {keep})",
            f"{x}.{rng.choice(['max', 'min'])}({a}, {keep})[{rng.randrange(2)}]",
            f"{x}.{rng.choice(['sum', 'max', 'argmin'])}()",
            f"{x}.cumsum({a})",
            f"{x}.sort(dim={a}, descending={keep}, stable=True)[{rng.randrange(2)}]",
            f"{x}.detach().topk(1, {a}).values",
        ]
    )


def rearrangement(rng, x, y):
    a = axis(rng, x)
    return rng.choice(
        [
            f"lib.{rng.choice(['cat', 'stack'])}([{x}, {rng.choice([x, y])}], {a})",
            f"{x}.flip({a})",
            f"{x}.roll({rng.choice([1, -2])}, {rng.choice([a, ()])})".replace(", ())", ")"),
            f"{x}.repeat({[rng.choice([1, 2]) for _ in x.shape]})",
            f"{x}.repeat_interleave(2, {a})",
            f"{x}.{rng.choice(['tril', 'triu'])}({rng.choice([0, 1, -1])})",
            f"{x}.diag()",
            f"F.pad({x}, ({rng.randrange(-1, 3)}, {rng.randrange(3)}))",
            *[f"{x}[{picking_key(rng, x)}]"] * 2,
            f"{x}.index_select({a}, lib.tensor([0, 0]))",
            f"{x}.gather({a}, {positions(rng, x, a)})",
            f"{x}.scatter({a}, {positions(rng, x, a)}, {x})",
        ]
    )


def product(rng, x, y):
    rank = x.rank - 2
    if x.dtype == "bool":
        return f"{x}.long()"
    if rank in (1, 2) and x.shape[1] and rng.random() < 0.7:
        shape = (2, x.shape[1], *[rng.choice([1, 2])] * rank)
        weight = f"(lib.arange({2 * shape[1] * shape[2] ** rank}) % 3 - 1).view{shape}.to({x}.dtype)"
        pool = f"F.max_pool{rank}d({x}, 2, {rng.choice([1, 2])})"
        return rng.choice([pool, *[f"F.conv{rank}d({x}, {weight}, padding={rng.randrange(2)})"] * 2])
    y = f"{y}.to({x}.dtype)" if "float" in x.dtype or "float" not in y.dtype else x
    return rng.choice(
        [f"{x} @ {y}", f"{x} @ {x}.mT", f"{x}.mT @ {x}", f"lib.einsum('...i,...i->...', {x}, {y}).to({x}.dtype)"]
    )


def write(rng, x, y):
    source = f"{y}.clone()" if y.memory == x.memory else y.name  # an overlap has no defined result
    if "uint" in x.dtype and "float" in y.dtype:
        source += ".abs()"
    value, a = rng.choice([source, f"{source}.sum()", number(rng, x), number(rng, x)]), axis(rng, x)
    return rng.choice(
        [
            *[f"{x}[{basic_key(rng, x)}] {rng.choice(['=', '=', '+=', '*='])} {value}"] * 4,
            *[f"{x}[{picking_key(rng, x)}] {rng.choice(['=', '=', '+='])} {value}"] * 2,
            f"{x}[{x} > 0] = {number(rng, x)}",
            f"{x}.{rng.choice(['add_', 'sub_', 'mul_'])}({value})",
            f"{x}.{rng.choice(['zero_', 'neg_', 'relu_', 'tril_'])}()",
            f"{x}.copy_({source})",
            f"{x}.fill_({number(rng, x)})",
            f"{x}.clamp_(max=1)",
            f"{x}.masked_fill_({y} > 0, {number(rng, x)})",
            f"{x}.{rng.choice(['scatter_', 'scatter_add_'])}({a}, {positions(rng, x, a)}, {x} * 2)",
            f"{x}.{rng.choice(['flatten', 'contiguous', 'diagonal'])}()[..., 0] = {number(rng, x)}",
        ]
    )


def inexact(rng, x, _):
    """These round, so nothing is computed from them: a comparison could then go either way."""
    a, x = axis(rng, x), f"{x}.float()"
    return rng.choice(
        [
            f"{x}.{rng.choice(['tanh', 'sigmoid', 'sin', 'erf'])}()",
            f"{x}.{rng.choice(['softmax', 'log_softmax', 'mean', 'logsumexp'])}({a})",
            f"F.{rng.choice(['gelu', 'silu', 'elu', 'softplus'])}({x})",
            f"{x} / ({x}.abs() + 3)",
        ]
    )


VIEWS = [view] * 5 + [view_or_copy] * 3 + [overlapping_view]
KINDS = [*VIEWS, *[pointwise] * 5, *[reduction, rearrangement, product] * 2, *[write] * 7, inexact]
