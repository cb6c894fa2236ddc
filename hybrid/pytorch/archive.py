"""Reading a `.pt2` file without running any code in it.

`torch.export.load` unpickles, evaluates the sizes' text, and looks up whatever the file names. Here no pickle is read,
and PyTorch's deserializer gets the graph only once each string in it is known to be harmless.
"""

from __future__ import annotations

import ast
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram

from hybrid.ir.base.errors import ArgumentError, Error, FormatError, UnsupportedError
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph
from hybrid.pytorch.decomposing import runnable
from hybrid.pytorch.edge import edge_of
from hybrid.pytorch.importer import imported
from hybrid.pytorch.operators import OPERATORS
from hybrid.pytorch.sizes import NUMBERS

MAX_DOCUMENT = 1 << 30  # bytes of JSON
MAX_DEPTH = 200
_LONGEST_SIZE = 10_000
_NAME = re.compile(r"(?!__\w+__$)[A-Za-z_]\w*|", re.ASCII)
_PATH = re.compile(r"(?!(.*\.)?__)[\w.-]*", re.ASCII)
_WORDS = re.compile(r"[\w ,.>-]*", re.ASCII)  # such as a mode, or an equation of einsum
_SYMPY_FUNCTIONS = """
    Symbol Integer Rational Float Add Mul Pow PowByNatural FloatPow Max Min Abs Mod PythonMod FloorDiv CleanDiv CeilDiv
    IntTrueDiv FloatTrueDiv ToFloat TruncToInt TruncToFloat FloorToInt CeilToInt RoundToInt RoundDecimal Identity
    Equality Unequality GreaterThan LessThan StrictGreaterThan StrictLessThan And Or Not Piecewise ExprCondPair
    IsNonOverlappingAndDenseIndicator OpaqueUnaryFn_sqrt OpaqueUnaryFn_log2
"""


def load(path: Path, sizes: Mapping[str, int] = {}, shapes: Mapping[str, Sequence[int | str]] = {}) -> Graph:
    """`sizes` fixes dimensions, and `shapes` gives inputs' whole shapes.

    Tuples and lists among its inputs and outputs are kept. Any other container becomes a dictionary.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            program, guards = _Reader(archive, path.stat().st_size).program()
        edge = edge_of(program)
        return imported(runnable(program), edge._replace(inputs=_resized(edge.inputs, sizes, shapes)), guards)
    except (OSError, MemoryError):
        raise
    except Error as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    except Exception as error:  # the deserializer has no errors of its own
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line[:200]}"
        raise FormatError(f"cannot load {path}: it is no sound file of torch.export.save ({reason})") from error


def _resized(
    types: Mapping[str, TensorType], sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, TensorType]:
    declared = {name: [n if isinstance(n, int) else str(n) for n in each.shape] for name, each in types.items()}
    if unknown := sorted(shapes.keys() - declared.keys()):
        raise ArgumentError(f"there is no input {unknown[0]!r} among {list(declared)}")
    declared |= {name: list(shape) for name, shape in shapes.items()}
    names = {n for shape in declared.values() for n in shape if isinstance(n, str)}
    if unknown := sorted(sizes.keys() - names):
        raise ArgumentError(f"there is no dimension {unknown[0]!r} among {sorted(names)}")
    return {
        name: TensorType(types[name].dtype, tuple(n if isinstance(n, int) else sizes.get(n, dim(n)) for n in shape))
        for name, shape in declared.items()
    }


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self.archive = archive
        self.entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        self.storages: dict[str, torch.Tensor] = {}
        if sum(each.file_size for each in self.entries.values()) > max(100 * size, 1 << 26):
            raise FormatError("it unpacks to more than 100 times its size")

    def program(self) -> tuple[ExportedProgram, list[str]]:
        """The guards are kept from PyTorch, which would run them."""
        models = [found[1] for name in self.entries if (found := re.fullmatch(r"models/(.+)\.json", name))]
        if len(models) != 1:
            raise FormatError(f"expected one exported program, found {len(models)}; AOTInductor's code is never run")
        document = self._json(f"models/{models[0]}.json")
        guards, document["guards_code"], document["verifiers"] = document.get("guards_code", []), [], ["TRAINING"]
        module = document["graph_module"]
        fields = module.pop("treespec_namedtuple_fields", {})
        module["module_call_graph"] = module["module_call_graph"][:1]
        specs = {key: module["module_call_graph"][0]["signature"].pop(key) for key in ("in_spec", "out_spec")}
        document.pop("torch_version", None)
        missing: set[str] = set()
        document = _checked(document, "", missing, 0)
        if missing:
            raise UnsupportedError(f"the model uses operators that are not supported: {', '.join(sorted(missing))}")
        for key, text in specs.items():
            spec = json.dumps([1, _plain_spec(json.loads(text)[1], fields)])
            document["graph_module"]["module_call_graph"][0]["signature"][key] = spec
        weights = self._tensors("data/weights", f"{models[0]}_weights_config.json")
        constants = self._tensors("data/constants", f"{models[0]}_constants_config.json")
        parsed = serialize._dict_to_dataclass(schema.ExportedProgram, document)
        program = serialize.ExportedProgramDeserializer().deserialize(parsed, weights, constants, None)
        return program, guards

    def _json(self, name: str) -> Any:
        if name not in self.entries:
            raise FormatError(f"it lacks {name}, so its weights are pickled, as before PyTorch 2.9; export it again")
        if self.entries[name].file_size > MAX_DOCUMENT:
            raise FormatError(f"{name} is past the limit of {MAX_DOCUMENT:,} bytes")
        return json.loads(self.archive.read(self.entries[name]))

    def _tensors(self, folder: str, config: str) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, entry in self._json(f"{folder}/{config}")["config"].items():
            if entry["use_pickle"]:
                raise UnsupportedError(f"{name!r} is a pickled object, and reading it could run code")
            meta, path = entry["tensor_meta"], f"{folder}/{entry['path_name']}"
            dtype = serialize.deserialize_scalar_type(schema.ScalarType(meta["dtype"]))
            if path not in self.storages:
                data = bytearray(self.archive.read(self.entries[path]))
                self.storages[path] = torch.frombuffer(data or bytearray(16), dtype=torch.uint8)[: len(data)]
            shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            x = self.storages[path].view(dtype).as_strided(shape, strides, meta["storage_offset"]["as_int"])
            if x.numel() > max(len(self.storages[path]), 1 << 26):
                raise FormatError(f"{name!r} has far more elements than bytes")
            tensors[_text(name, "path")] = torch.nn.Parameter(x, meta["requires_grad"]) if entry["is_param"] else x
        return tensors


def _refuse(what: str, text: str) -> NoReturn:
    raise FormatError(f"expected {what}, got {text[:100]!r}")


def _checked(value: Any, key: str, missing: set[str], depth: int) -> Any:
    """A copy in which each string is of the kind that its key calls for."""
    if depth > MAX_DEPTH:
        raise FormatError(f"it is nested deeper than the limit of {MAX_DEPTH}")
    if key == "metadata":
        return _origin(value)
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if isinstance(value, list):
        return [_checked(each, key, missing, depth + 1) for each in value]
    if isinstance(value, dict):
        if str(value.get("target")).startswith("torch.ops.aten._assert_"):  # their messages are free text
            for argument in (each["arg"] for each in value["inputs"] if "as_string" in each["arg"]):
                argument["as_string"] = "".join(_WORDS.findall(_spelled_out(argument["as_string"])))
        if key == "range_constraints":  # those of formulas follow from their symbols'
            value = {name: bounds for name, bounds in value.items() if name.isidentifier()}
        inner = "entry" if key.endswith("_values") else None  # these have the names of values as their keys
        return {_text(name, "name"): _checked(each, inner or name, missing, depth + 1) for name, each in value.items()}
    if isinstance(value, str) and key in ("target", "as_operator") and not _is_operator(value):
        missing.add(value.removeprefix("torch.ops.")[:100])
    return _text(value, key) if isinstance(value, str) and key not in ("target", "as_operator") else value


def _spelled_out(message: str) -> str:
    for sign, words in {">=": "at least", "<=": "at most", "<": "below"}.items():
        message = message.replace(sign, words)
    return message


def _text(text: str, key: str) -> str:
    if key == "expr_str":
        if len(text) > _LONGEST_SIZE or not _is_formula(ast.parse(text, mode="eval").body):
            _refuse("the formula of a size", text)
    elif key in ("as_string", "as_strings", "as_float", "as_floats"):
        if not _WORDS.fullmatch(text):
            _refuse("plain words", text)
    elif not (_NAME if key in ("name", "as_name", "forward_arg_names") else _PATH).fullmatch(text):
        _refuse("a name", text)
    return text


def _is_formula(tree: ast.expr) -> bool:
    """SymPy evaluates any string but a symbol's name and a float's digits."""
    match tree:
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], keywords):
            plain = re.fullmatch(r"[a-z]+\d+|-?\d+\.\d*(e[-+]?\d{1,3})?", text)
            return bool(plain) and all(_is_small(each.value, 128) for each in keywords)
        case ast.Call(ast.Name("Pow" | "PowByNatural"), [base, ast.Call(ast.Name("Integer"), [power], [])], []):
            return _is_formula(base) and _is_small(power, 8) and "Symbol" in ast.unparse(base)
        case ast.Call(ast.Name(name), operands, []):
            return name in _SYMPY_FUNCTIONS.split() and not name.startswith("Pow") and all(map(_is_formula, operands))
        case ast.Name("true" | "false"):
            return True
    return _is_small(tree, 1 << 64)


def _is_small(tree: ast.expr, limit: int) -> bool:
    match tree:
        case ast.Constant(int(number)) | ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return number <= limit
    return False


def _is_operator(name: str) -> bool:
    """One of tensors or of sizes. TorchScript's own operators, and those that open files, are neither."""
    match name.split("."):
        case ["torch", "ops", "aten" | "prims" as space, packet, overload] if (
            packet.isidentifier() and overload.isidentifier()
        ):
            op = getattr(getattr(getattr(torch.ops, space), packet, None), overload, None)
            if not isinstance(op, torch._ops.OpOverload) or "filename" in str(op._schema) or packet == "_print":
                return False
            return packet in OPERATORS or bool(torch._C._dispatch_has_kernel(op.name()))
        case ["torch", "ops", "higher_order", function]:
            return function in OPERATORS
        case ["_operator" | "math" | "torch", function]:
            return function in NUMBERS or name == "_operator.getitem"
    return False


def _origin(metadata: dict[str, str]) -> dict[str, str]:
    """Only the source lines and the module's path."""
    frames = re.findall(r'File "[\w ./\\:@+~<>-]*", line \d+', metadata.get("stack_trace", ""))
    path = re.findall(r"(?:^|;)[^,;]*,([\w.-]*),", metadata.get("nn_module_stack", ""))[-1:]
    kept = {"stack_trace": "\n".join(frames), "nn_module_stack": f"module,{path[0]},Module" if path else ""}
    return {key: text for key, text in kept.items() if text}


def _is_key(key: Any) -> bool:
    """PyTorch writes a keyword input's name into Python source."""
    return type(key) is int or (type(key) is str and bool(_WORDS.fullmatch(key)))


def _plain_spec(spec: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """A nest's structure in built-in containers, since another's name or keys could make PyTorch import a module."""
    kind, children = spec["type"], [_plain_spec(each, fields) for each in spec["children_spec"]]
    if kind in (None, "builtins.tuple", "builtins.list"):
        return {"type": kind, "context": kind and "null", "children_spec": children}
    if kind == "collections.namedtuple":
        keys = fields.get(spec["context"], {}).get("field_names")
    else:
        keys = json.loads(spec["context"]) if isinstance(spec["context"], str) else None
        keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # of a dataclass
    if not (isinstance(keys, list) and len(keys) == len(children) and all(map(_is_key, keys))):
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}
    return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
