"""Makes a program line by line, keeping each line that PyTorch accepts.

All values stay small multiples of a quarter, so arithmetic is exact and every path must give the very same numbers.
"""

import random
import warnings
from dataclasses import dataclass, field
from functools import lru_cache

import ml_dtypes
import numpy as np
import torch

from tests.random_programs import control, lines

# The values of the dynamic size. A program must be valid at the first two, which no fixed size equals.
ROWS = (5, 7, 1, 0)
FIRST_WITH_CONTROL = 1_000_000  # from this seed on, programs have branches, loops and sizes from data
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError)
_MAX_ELEMENTS, _MAX_VALUE = 600, 60
_WEIGHTS = np.arange(_MAX_ELEMENTS + 50, dtype=np.float32) % 3 + 1


def as_array(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    if isinstance(tensor, torch.Tensor) and tensor.dtype is torch.bfloat16:
        return tensor.detach().float().numpy().astype(ml_dtypes.bfloat16)
    return np.asarray(tensor.detach().cpu().numpy())


@lru_cache(maxsize=256)
def _code(line):
    return compile(line, "<random program>", "exec")


@dataclass
class Program:
    seed: int
    inputs: list  # (shape, dtype) of each, with None for the dynamic size
    tracked: bool  # whether it also gives the gradients of its floating-point inputs
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)  # the names of its variables

    @property
    def dynamic(self):
        return [{axis: "n" for axis, size in enumerate(shape) if size is None} for shape, _ in self.inputs]

    @property
    def rows(self):
        return ROWS if any(self.dynamic) else ROWS[:1]

    def arrays(self, rows):
        rng = np.random.default_rng([self.seed, rows])
        return [
            np.asarray(rng.integers(0 if dtype[0] in "u" else -3, 4, [rows if n is None else n for n in shape]))
            .clip(*(0, 1) if dtype == "bool" else (None, 9))
            .astype(dtype)[...]
            for shape, dtype in self.inputs
        ]

    def tensors(self, lib, rows, **options):
        arrays = self.arrays(rows)
        return [lib.tensor(x.astype(np.float32), **options).to(getattr(lib, x.dtype.name)) for x in arrays]

    def start(self, lib, tensors):
        """The names that the first line sees, and the leaves behind the inputs."""
        names, leaves = {"lib": lib, "F": lib.nn.functional, **control.names_for(lib, _is_exact)}, []
        for number, x in enumerate(tensors):
            if self.tracked and x.is_floating_point():
                leaves.append(x.detach().requires_grad_())
                x = leaves[-1].clone()
            names[f"v{number}"] = x
        return names, leaves

    def run(self, lib, *tensors):
        """Every variable as it is at the end, and then the gradients."""
        with lib.enable_grad():
            names, leaves = self.start(lib, tensors)
            for line in self.lines:
                exec(_code(line), names)
            results = [names[name] for name in self.results]
            found, tracked = [None] * len(leaves), {at: x for at, x in enumerate(results) if x.requires_grad}
            if tracked:  # each element counts differently, so a gradient that lands in the wrong place shows
                weights = lib.tensor(_WEIGHTS)
                seeds = [weights.narrow(0, at, x.numel()).view(x.shape).to(x.dtype) for at, x in tracked.items()]
                found = lib.autograd.grad(list(tracked.values()), leaves, seeds, allow_unused=True)
        gradients = [lib.zeros_like(x) if slope is None else slope for x, slope in zip(leaves, found, strict=True)]
        return tuple(x.detach() for x in (*results, *gradients))

    def expected(self, rows):
        """PyTorch's results and the inputs as it leaves them; or None, if it refuses this size."""
        tensors = self.tensors(torch, rows)
        try:
            with warnings.catch_warnings(action="ignore"):
                results = self.run(torch, *tensors)
        except REFUSALS:
            return None
        exact = (x for name, x in zip(self.results, results, strict=False) if name[0] == "v")
        return (results, tensors) if all(map(_is_exact, exact)) else None

    def __str__(self):
        inputs = [f"v{number}: {dtype}{list(shape)}" for number, (shape, dtype) in enumerate(self.inputs)]
        return "\n".join([f"# {', '.join(inputs)}{', with gradients' * self.tracked}", *self.lines])


def _is_exact(x):
    if x.numel() > _MAX_ELEMENTS or x.ndim > 5:
        return False
    values = x.detach().double().numpy() * 4
    return bool(np.abs(values).max(initial=0) <= 4 * (255 if x.element_size() == 1 else _MAX_VALUE)) and not (
        (values % 1).any()
    )


class _Draft:
    """A program, and its variables in PyTorch at each size that it must be valid at."""

    def __init__(self, program):
        self.program, self.frozen = program, set()
        self.restart()

    def restart(self):
        program = self.program
        self.worlds = [program.start(torch, program.tensors(torch, rows))[0] for rows in program.rows[:2]]
        for names in self.worlds:
            for line in program.lines:
                exec(_code(line), names)

    def variable(self, name):
        """The name may be an expression. None if PyTorch refuses that, or it is not exact."""
        try:
            first, last = (eval(name, self.worlds[at]) for at in (0, -1))
        except REFUSALS:
            return None
        if not name.isidentifier() and not (first.ndim == last.ndim and _is_exact(first) and _is_exact(last)):
            return None
        shape = tuple(a if a == b else None for a, b in zip(first.shape, last.shape, strict=True))
        dtype = str(first.dtype).removeprefix("torch.")
        return lines.Variable(name, shape, dtype, first.untyped_storage().data_ptr(), name not in self.frozen)

    def accepts(self, line, name, writes):
        """Adds the line, if it is valid and leaves the variable `name` exact."""
        done = 0
        try:
            for names in self.worlds:
                exec(_code(line), names)
                done += 1
                if name[0] == "v" and not _is_exact(names[name]):
                    break
                if writes:
                    [each.grad_fn for each in map(names.get, self.program.results)]  # PyTorch may object only now
            else:
                self.program.lines.append(line)
                return True
        except REFUSALS:
            pass
        if writes and (done or "+=" in line or "*=" in line):
            self.restart()
        return False


def _shape(rng, dynamic):
    shape = [rng.choice([1, 2, 2, 3, 3, 4] * 4 + [0]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
    for _ in range(rng.choice([1, 1, 2]) if dynamic and shape else 0):
        shape[rng.randrange(len(shape))] = None
    return tuple(shape)


def random_program(seed):
    rng = random.Random(seed)
    dynamic, dtype = rng.random() < 0.5, rng.choice(lines.DTYPES)
    shape = _shape(rng, dynamic)
    other = rng.choice([shape, shape[1:], shape[::-1], _shape(rng, dynamic)]), rng.choice([dtype, *lines.DTYPES[::3]])
    program = Program(seed, [(shape, dtype), other], rng.random() < 0.5, results=["v0", "v1"])
    kinds = lines.KINDS
    if seed >= FIRST_WITH_CONTROL:
        kinds, program.tracked = kinds + control.KINDS, rng.random() < 0.15
    draft, length = _Draft(program), rng.randrange(4, 14)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4 * length):
            usable = [name for name in program.results if name[0] == "v"]
            x, y = draft.variable(rng.choice(usable[-2:] * 2 + usable)), draft.variable(rng.choice(usable))
            kind = rng.choice(kinds)
            name = f"{'r' if kind is lines.inexact else 'v'}{len(program.results)}"
            text = kind(rng, x, y, draft.variable) if kind in control.KINDS else kind(rng, x, y)
            if kind is lines.write:
                if x.writable:
                    draft.accepts(text, x.name, writes=True)
            elif draft.accepts(f"{name} = {text}", name, writes=False):
                program.results.append(name)
                if kind is lines.overlapping_view or (kind in lines.VIEWS and not x.writable):
                    draft.frozen.add(name)
            if len(program.lines) == length:
                break
    if program.tracked and program.expected(ROWS[0]) is None:  # a write changed what a gradient needs
        program.tracked = False
    return program
