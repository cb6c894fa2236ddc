"""Compares our public names with PyTorch's: `python -m tests.pytorch_coverage > docs/pytorch-coverage.md`."""

import inspect
import pkgutil
import textwrap

import torch

NAMESPACES = (
    "", ".Tensor", ".amp", ".autograd", ".autograd.functional", ".distributions", ".fft", ".func", ".linalg", ".nn",
    ".nn.functional", ".nn.init", ".nn.utils", ".nn.utils.rnn", ".optim", ".optim.lr_scheduler", ".optim.swa_utils",
    ".sparse", ".special", ".testing", ".utils.data",
)  # fmt: skip
OTHER_MEANING = {"": {"trace"}}


def documented(owner):
    """The functions, classes and properties with a docstring, which PyTorch's internal ones mostly lack."""
    for name in getattr(owner, "__all__", dir(owner)):
        member = inspect.getattr_static(owner, name, None)
        origin = getattr(member, "__module__", None) or "torch"
        is_code = inspect.isroutine(member) or inspect.isclass(member) or inspect.isdatadescriptor(member)
        is_binding = origin == "torch._C" and owner is torch
        if not name.startswith("_") and is_code and member.__doc__ and origin.startswith("torch") and not is_binding:
            yield name


def ours(suffix):
    try:
        owner = pkgutil.resolve_name(f"hybrid{suffix}")
    except AttributeError:
        return set()
    return set(getattr(owner, "__all__", dir(owner))) - OTHER_MEANING.get(suffix, set())


def page():
    rows, lists = [], []
    for suffix in NAMESPACES:
        names = set(documented(pkgutil.resolve_name(f"torch{suffix}")))
        missing = sorted(names - ours(suffix), key=lambda name: (name.lower(), name))
        rows.append(f"| `torch{suffix}` | {len(names) - len(missing)} | {len(names)} |")
        if missing:
            listed = "all" if len(missing) == len(names) else ", ".join(f"`{name}`" for name in missing)
            lists.append(textwrap.fill(f"- **torch{suffix}**: {listed}", 120, subsequent_indent="  "))
    version = ".".join(torch.__version__.split(".")[:2])
    return "\n".join([
        "# Coverage of PyTorch's names",
        "",
        f"This page counts the functions, classes and properties of PyTorch {version} that have a docstring. A name",
        "that hybrid has may still refuse an argument; see [the differences](pytorch-differences.md).",
        "`python -m tests.pytorch_coverage` prints the page.",
        "",
        "| Namespace | In hybrid | In PyTorch |",
        "|---|---|---|",
        *rows,
        "",
        "## Missing names",
        "",
        *lists,
    ])  # fmt: skip


if __name__ == "__main__":
    print(page())
