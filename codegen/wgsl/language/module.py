"""One shader in the making: its bindings, its run-time sizes and its entry point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hybrid.codegen.wgsl.language import library
from hybrid.codegen.wgsl.language.scalars import is_checked
from hybrid.codegen.wgsl.language.storage import Slot
from hybrid.codegen.wgsl.language.writer import Writer
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import Atom, Size
from hybrid.ir.kernel.kernels import Kernel, extent

MAX_THREADS = 256  # in a workgroup, by WebGPU's baseline limits

SIZES_BINDING, STATUS_BINDING, FIRST_BUFFER_BINDING = 0, 1, 2

# The dimension by which a shader that is dispatched several times sees which time it is. No graph has an empty name.
ROUND = ""


class Target(NamedTuple):
    busy_threads: int  # about how many invocations it takes to keep the device busy
    page_bytes: int  # the most that one binding holds


class Shader(NamedTuple):
    """WGSL, and how to launch it. The kernel's buffers follow the sizes and the status, page by page."""

    source: str
    schedule: str
    dims: tuple[str, ...]  # the named dimensions in the `sizes` uniform, if it has one
    written: tuple[bool, ...]  # for each buffer binding
    can_fail: bool  # whether it binds the status
    workgroups: Size
    threads: int
    rounds: Size
    trips: Size  # at most how many loop turns one invocation makes
    extremes: frozenset[Size]  # of the sizes that it uses as numbers; each must fit in 32 bits


class SharedArray(NamedTuple):
    """An array in workgroup memory. Booleans are stored as words, since NVIDIA's driver garbles arrays of them."""

    name: str
    element: str

    @property
    def stored(self) -> str:
        return self.element.replace("bool", "u32")

    def read(self, index: str) -> str:
        place = f"{self.name}[{index}]"
        return place if self.stored == self.element else f"{self.element}({place})"

    def write(self, index: str, value: str) -> str:
        return f"{self.name}[{index}] = {value if self.stored == self.element else f'{self.stored}({value})'};"


class Module(Writer):
    def __init__(self, kernel: Kernel, target: Target, pages: Sequence[int]) -> None:
        super().__init__()
        self.kernel, self.target = kernel, target
        self.slots = [Slot(n, buffer, pages[n], target.page_bytes) for n, buffer in enumerate(kernel.buffers)]
        for slot, _, value in kernel.stores:
            self.slots[slot].is_narrowed = kernel.buffers[slot].dtype is not value.dtype
        self.checks_integers = any(is_checked(expr.dtype) for expr in kernel.expressions)
        self.rounds: Size = 1
        self._dims: dict[str, str] = {}
        self._shared: list[str] = []
        self._launch: tuple[str, Size, int] = ("", 0, 0)

    def dim(self, atom: Atom) -> str:
        """Dimensions are numbered, so that no user's name reaches the source."""
        return "sizes." + self._dims.setdefault(atom.args[0], f"d{len(self._dims)}")

    def shared(self, hint: str, element: str, length: int) -> SharedArray:
        array = SharedArray(self.fresh(hint), element)
        self._shared.append(f"var<workgroup> {array.name}: array<{array.stored}, {length}>;")
        return array

    @contextmanager
    def entry(self, schedule: str, workgroups: Size, workgroups_text: str, threads: int) -> Iterator[None]:
        """The entry point, in which `group` and `thread` number the workgroup and the invocation within it."""
        self._launch = (schedule, workgroups, threads)
        with self.function(
            f"@compute @workgroup_size({threads})\n"
            "fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,\n"
            "        @builtin(local_invocation_index) local: u32)"
        ):
            self.line("let group = i32(id.y * grid.x + id.x);")  # one dimension of a grid ends at 65,535
            self.line("let thread = i32(local);")
            self.line("hidden_zero = id.z;")
            self.line(f"if group >= {workgroups_text} {{ return; }}")
            yield

    def finish(self) -> Shader:
        schedule, workgroups, threads = self._launch
        accessors = [function for slot in self.slots for function in slot.functions()]
        helpers = library.called_by("\n".join([*accessors, *self.functions]))
        head = [f"// {schedule}", "var<private> hidden_zero: u32;"]
        if self._dims:
            head.append(f"struct Sizes {{ {', '.join(f'{name}: i32' for name in self._dims.values())} }}")
            head.append(f"@group(0) @binding({SIZES_BINDING}) var<uniform> sizes: Sizes;")
        if "report" in helpers:
            head.append("struct Status { raised: atomic<u32>, fault: i32, index: i32, limit: i32 }")
            head.append(f"@group(0) @binding({STATUS_BINDING}) var<storage, read_write> status: Status;")
        written: list[bool] = []
        for slot in self.slots:
            head += slot.declarations(FIRST_BUFFER_BINDING + len(written))
            written += [slot.buffer.written] * slot.pages
        parts = ["\n".join(head + self._shared), *reversed(self.functions), "\n".join(accessors), *helpers.values()]
        return Shader(
            source="\n\n".join(parts) + "\n",
            schedule=schedule,
            dims=tuple(self._dims),
            written=tuple(written),
            can_fail="report" in helpers,
            workgroups=workgroups,
            threads=threads,
            rounds=self.rounds,
            trips=self.trips,
            extremes=frozenset(_extremes(self.kernel)),
        )


def _extremes(kernel: Kernel) -> Iterator[Size]:
    """The model's own arithmetic on sizes and positions, such as `n * n`, at the first and last points of the loops."""
    for size in {size for expr in kernel.expressions if expr.op in ("index", "inside") for size in expr.sizes}:
        if any(atom.kind == "lookup" for atom in sizes.leaves(size)):  # a checked index, so within a tensor
            continue
        for part in (
            size,
            *(arg for atom in sizes.atoms(size) if atom.kind not in ("dim", "var") for arg in atom.args),
        ):
            variables = [atom for atom in sizes.leaves(part) if atom.kind == "var"]
            rising = {v: sizes.nonnegative(sizes.stride_of(part, v) or 0) for v in variables}
            for highest in (True, False):
                yield sizes.substitute(part, {v: extent(v) - 1 if up == highest else 0 for v, up in rising.items()})
