"""How elements lie in GPU buffers, and the WGSL functions that load and store them.

Half-precision floats are packed two to a word, which needs no optional feature. Every other type takes
one word: narrower ones are widened, and 64-bit integers must fit in a signed word.
"""

from __future__ import annotations

from collections.abc import Collection

from hybrid.ir.base.dtypes import DType, float16, float64, uint64
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.kernel.kernels import Buffer

ATOMICS = {"add": "atomicAdd", "maximum": "atomicMax", "minimum": "atomicMin"}


def register_type(dtype: DType) -> str:
    """The WGSL type that holds a value while it is computed with."""
    if dtype is float64:
        raise DeviceError("the GPU has no float64; convert with .float(), or use the CPU")
    return "i32" if dtype is uint64 else {"bool": "bool", "uint": "u32", "int": "i32", "float": "f32"}[dtype.kind]


def stored_bytes(dtype: DType) -> int:
    return 2 if dtype.is_half else 4


class Slot:
    """One of a kernel's buffers. A buffer that exceeds one binding is bound in several `pages`."""

    def __init__(self, number: int, buffer: Buffer, pages: int, page_bytes: int) -> None:
        self.name, self.buffer, self.pages = f"b{number}", buffer, pages
        self._page_length = page_bytes // stored_bytes(buffer.dtype)
        self._type = register_type(buffer.dtype)
        self._word = "u32" if self._type == "bool" else self._type
        self._used: set[str] = set()
        self.is_narrowed = False  # whether the graph has float32 here, so that an overflow is a fault

    def load(self, offset: str, wide: bool) -> str:
        """With `wide`, the four elements from `offset`, which is a multiple of 4."""
        return self._call("load4" if wide else "load", offset)

    def store(self, offset: str, value: str, wide: bool) -> str:
        if self.is_narrowed:
            value = f"within_f16_x4({value})" if wide else f"within_f16({value})"
        return self._call("store4" if wide else "store", offset, value) + ";"

    def exchange(self, combine: str, offset: str, value: str) -> str:
        """Combines an integer with an element in one indivisible step, and gives what was there. No other use may."""
        return self._call(combine, offset, value)

    def _call(self, access: str, *arguments: str) -> str:
        self._used.add(access)
        return f"{access}_{self.name}({', '.join(arguments)})"

    @property
    def _in_quads(self) -> bool:
        # A store to one component may rewrite the whole vector, and so race with its neighbours.
        return self._used.isdisjoint({"store", *ATOMICS}) and (self.buffer.dtype.is_half or bool(self._used - {"load"}))

    def declarations(self, first_binding: int) -> list[str]:
        if self.buffer.dtype.is_half:
            element = "vec2<u32>" if self._in_quads else "atomic<u32>"
        elif not self._used.isdisjoint(ATOMICS):
            element = f"atomic<{self._word}>"
        else:
            element = f"vec4<{self._word}>" if self._in_quads else self._word
        mode = "read_write" if self.buffer.written else "read"
        return [
            f"@group(0) @binding({first_binding + page}) var<storage, {mode}> {self._array(page)}: array<{element}>;"
            for page in range(self.pages)
        ]

    def _array(self, page: int) -> str:
        return self.name if self.pages == 1 else f"{self.name}_page{page}"

    def functions(self) -> list[str]:
        needed: Collection[str] = self._used if self._in_quads else self._used | {a.rstrip("4") for a in self._used}
        return [self._function(access) for access in sorted(needed)]

    def _function(self, access: str) -> str:
        value = f"vec4<{self._type}>" if access.endswith("4") else self._type
        signature = f"(i: i32) -> {value}" if access.startswith("load") else f"(i: i32, x: {value})"
        if access in ATOMICS:
            signature += f" -> {value}"
        if access == "load4" and not self._in_quads:
            body = f"return vec4({', '.join(f'load_{self.name}(i + {lane})' for lane in range(4))});"
        elif access == "store4" and not self._in_quads:
            body = " ".join(f"store_{self.name}(i + {lane}, x[{lane}]);" for lane in range(4))
        else:
            body = self._statement(access, self._array(0), "i")
            for page in range(1, self.pages):
                start = page * self._page_length
                later = self._statement(access, self._array(page), f"(i - {start})")
                body = f"if i >= {start} {{ {later} }} else {{ {body} }}"
        return f"fn {access}_{self.name}{signature} {{ {body} }}"

    def _statement(self, access: str, array: str, i: str) -> str:
        if self.buffer.dtype.is_half:
            return self._half_statement(access, array, i)
        if access in ATOMICS:
            return f"return {ATOMICS[access]}(&{array}[{i}], x);"
        wide = access.endswith("4")
        place = f"{array}[{i} >> 2]" + ("" if wide else f"[{i} & 3]") if self._in_quads else f"{array}[{i}]"
        if self._type != "bool":
            return f"return {place};" if access.startswith("load") else f"{place} = x;"
        form = "vec4<{}>" if wide else "{}"
        return f"return {form.format('bool')}({place});" if access[0] == "l" else f"{place} = {form.format('u32')}(x);"

    def _half_statement(self, access: str, array: str, i: str) -> str:
        kind = "f16" if self.buffer.dtype is float16 else "bf16"
        match access:
            case "load4":
                return f"let w = {array}[{i} >> 2]; return vec4(unpack_{kind}(w.x), unpack_{kind}(w.y));"
            case "store4":
                return f"{array}[{i} >> 2] = vec2(pack_{kind}(x.xy), pack_{kind}(x.zw));"
            case "load":
                word = f"{array}[{i} >> 2][({i} >> 1) & 1]" if self._in_quads else f"atomicLoad(&{array}[{i} >> 1])"
                return f"return unpack_{kind}({word} >> u32(16 * (i & 1))).x;"
        # The word's other half may belong to another invocation.
        word = f"&{array}[{i} >> 1]"
        return (
            f"let shift = u32(16 * (i & 1)); atomicAnd({word}, ~(0xffffu << shift)); "
            f"atomicOr({word}, pack_{kind}(vec2(x, 0.0)) << shift);"
        )
