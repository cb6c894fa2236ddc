"""The eager tape behind a tensor."""

from __future__ import annotations

from hybrid.core import dispatch
from hybrid.core.shortcuts import ShortcutRecord
from hybrid.core.tape import Leaf, OperationRecord, Outlet, Record
from hybrid.ir.base.errors import ArgumentError, AutogradError
from hybrid.ir.base.text import Text, printable
from hybrid.nn.module import Module
from hybrid.tensors import Tensor


def tape(loss: Tensor, module: Module | None = None) -> Text:
    """The operations that `loss.backward()` would go back through, oldest first, with what each keeps for it.

    `module` lends its parameters' names. An operand that needs no gradient shows as `_`.

    >>> x = hy.ones(3, requires_grad=True)
    >>> hy.inspect.tape(x.exp())
    %0 = leaf: float32[3]
    %1 = exp(%0: float32[3])  # saves float32[3]
    """
    if not dispatch.is_tensor(loss):
        raise ArgumentError(f"expected a tensor, got {type(loss).__name__}")
    if not isinstance(module, Module | None):
        raise ArgumentError(f"module: expected a module, got {type(module).__name__}")
    if (last := dispatch.record_of(loss)) is None:
        raise AutogradError("this tensor has no tape, since nothing that it comes from requires a gradient")
    reached, pending = {last}, [last]
    while pending:
        fresh = {parent for parent in pending.pop().parents if parent} - reached
        reached |= fresh
        pending += fresh
    parameters = {id(tensor): name for name, tensor in module.named_parameters()} if module is not None else {}
    names: dict[Record, str] = {}
    lines: list[str] = []
    for entry in sorted(reached, key=lambda entry: entry.time):
        for step in entry.written_out() if isinstance(entry, ShortcutRecord) else [entry]:
            names[step] = names[entry] = f"%{len(lines)}"
            lines.append(printable(f"{names[step]} = {_step(step, names, parameters)}"))
    return Text("\n".join(lines))


def _step(entry: Record, names: dict[Record, str], parameters: dict[int, str]) -> str:
    if isinstance(entry, Leaf):
        tensor = entry.tensor()
        return "leaf (deleted)" if tensor is None else f"{parameters.get(id(tensor), 'leaf')}: {tensor._type}"
    operands = [names[parent] if parent else "_" for parent in entry.parents]
    if isinstance(entry, Outlet):
        return f"{operands[0]}[{entry.position}]"
    if not isinstance(entry, OperationRecord):
        return f"{entry.name}({', '.join(operands)})"
    arguments = [f"{name}: {type}" for name, type in zip(operands, entry.types, strict=True)]
    call = f"{entry.name}({', '.join([*arguments, *(f'{key}={value}' for key, value in entry.attrs.items())])})"
    if entry.saved is None:
        return f"{call}  # freed by backward"
    return (
        f"{call}  # saves {', '.join(str(each.alias._type) for each in entry.saved.values())}" if entry.saved else call
    )
