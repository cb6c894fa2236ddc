"""Random training steps that read and change Python state in many ways, run with and without `jit`.

`python -m tests.random_steps FIRST LAST` checks a range of seeds.
"""

# ruff: noqa: E501

import os
import random
import sys

import numpy as np

import hybrid as hy

# Each way to hold a setting: how it is made, how the step reads it, and how it is set to `v` from outside, unless that is
# by assigning to what the step reads. `@` makes names unique.
SETTINGS = {
    "global": ("G@ = 1.0", "G@", "globals()['G@'] = v"),
    "attribute": ("o@ = Box(); o@.gain = 1.0", "o@.gain"),
    "deep": ("o@ = Box(); o@.a = [{'k': (Box(),)}]; o@.a[0]['k'][0].g = 1.0", "o@.a[0]['k'][0].g"),
    "getattr": ("o@ = Box(); o@.lr = 1.0; n@ = 'l' + 'r'.lower()", "getattr(o@, n@)", "o@.lr = v"),
    "getattr default": ("o@ = Box()", "getattr(o@, 'late', 1.0)", "o@.late = v"),
    "vars": ("o@ = Box(); o@.hid = 1.0", "sum(vars(o@).values())", "o@.hid = v"),
    "__dict__": ("o@ = Box(); o@.hid = 1.0", "max(o@.__dict__.values())", "o@.hid = v"),
    "attrgetter": ("o@ = Box(); o@.hid = 1.0; f@ = operator.attrgetter('hid')", "f@(o@)", "o@.hid = v"),
    "format": ("o@ = Box(); o@.hid = 1.0", "float('{0.hid}'.format(o@))", "o@.hid = v"),
    "f-string": ("o@ = Box(); o@.shown = 1.0", "float(f'{o@.shown}')", "o@.shown = v"),
    "repr": ("o@ = types.SimpleNamespace(hid=1.0)", "float(f'{o@}'[14:-1])", "o@.hid = v"),
    "equality": ("o@, p@ = types.SimpleNamespace(hid=1.0), types.SimpleNamespace(hid=1.0)", "1 + (o@ == p@)", "o@.hid = v"),
    "match": (
        "o@ = Box(); o@.hid = 1.0\ndef f@():\n match o@:\n  case Box(hid=value): return value",
        "f@()",
        "o@.hid = v",
    ),
    "match mapping": ("d@ = {'k': 1.0}\ndef f@():\n match d@:\n  case {'k': value}: return value", "f@()", "d@['k'] = v"),
    "weak reference": ("o@ = Box(); o@.g = 1.0; w@ = weakref.ref(o@)", "w@().g", "o@.g = v"),
    "weak proxy": ("o@ = Box(); o@.g = 1.0; w@ = weakref.proxy(o@)", "w@.g", "o@.g = v"),
    "__gt__": (
        "class C@:\n def __gt__(self, other): return self.hid > other\no@ = C@(); o@.hid = 1.0",
        "(2.0 if o@ > 1.4 else 1.0)",
        "o@.hid = v",
    ),
    "__getattr__": (
        "class C@:\n def __getattr__(self, name): return t@[name]\nt@ = {'g': 1.0}; o@ = C@()",
        "o@.g",
        "t@['g'] = v",
    ),
    "__missing__": (
        "class C@(dict):\n def __missing__(self, key): return self.hid\no@ = C@(); o@.hid = 1.0",
        "o@['none']",
        "o@.hid = v",
    ),
    "property": ("class C@:\n g = property(lambda self: self._g)\no@ = C@(); o@._g = 1.0", "o@.g", "o@._g = v"),
    "descriptor": (
        "class D@:\n def __get__(self, *_): return self.hid\nd@ = D@(); d@.hid = 1.0\nclass C@: g = d@",
        "C@().g",
        "d@.hid = v",
    ),
    "class": ("class B@: g = 1.0\nclass C@(B@): pass\no@ = C@()", "o@.g", "B@.g = v"),
    "hidden class": ("class C@: g = 1.0\no@ = C@()", "o@.g"),
    "subclass": ("class B@: g = 1.0\nclass C@(B@): pass", "C@.g"),
    "metaclass": ("class M@(type): g = 1.0\nclass C@(metaclass=M@): pass", "C@.g", "M@.g = v"),
    "__class__": ("class C@: g = 1.0\no@ = C@()", "o@.g", "o@.__class__ = type('New', (), {'g': v})"),
    "new __dict__": ("o@ = Box(); o@.g = 1.0", "o@.g", "o@.__dict__ = {'g': v}"),
    "method": ("class C@:\n def f(self): return 1.0\no@ = C@()", "o@.f()", "C@.f = lambda self: v"),
    "new method": ("class C@: pass\no@ = C@()", "(1.0 if o@ else 2.0)", "C@.__bool__ = lambda self: v < 1.4"),
    "slots": ("class C@: __slots__ = ('g',)\no@ = C@(); o@.g = 1.0", "o@.g"),
    "data class": ("C@ = dataclasses.make_dataclass('C', ['hid']); o@ = C@(1.0)", "(1 + (o@ == C@(1.0)))", "o@.hid = v"),
    "astuple": ("o@ = dataclasses.make_dataclass('C', ['hid'])(1.0)", "dataclasses.astuple(o@)[0]", "o@.hid = v"),
    "named tuple": ("C@ = collections.namedtuple('C', 'g'); o@ = [C@(1.0)]", "o@[0].g", "o@[0] = C@(v)"),
    "enum": ("C@ = enum.Enum('C', {'A': 1.0, 'B': 2.0}); o@ = [C@.A]", "o@[0].value", "o@[0] = C@(1 + (v > 1.4))"),
    "closure": ("def m@():\n g = 1.0\n def s(v):\n  nonlocal g; g = v\n return lambda: g, s\nf@, s@ = m@()", "f@()", "s@(v)"),
    "default": ("def f@(g=1.0): return g", "f@()", "f@.__defaults__ = (v,)"),
    "keyword default": ("def f@(*, g=1.0): return g", "f@()", "f@.__kwdefaults__['g'] = v"),
    "code": ("def f@(): return 1.0", "f@()", "f@.__code__ = eval(f'lambda: {v}').__code__"),
    "function attribute": ("def f@(): pass\nf@.g = 1.0", "f@.g"),
    "partial": ("d@ = [1.0]; f@ = functools.partial(operator.getitem, d@)", "f@(0)", "d@[0] = v"),
    "bound built-in": ("d@ = {'k': 1.0}; f@ = d@.get", "f@('k')", "d@['k'] = v"),
    "lru_cache": ("d@ = [1.0]; f@ = functools.lru_cache(lambda: d@[0])", "f@()", "d@[0] = v; f@.cache_clear()"),
    "cached_property": (
        "class C@:\n g = functools.cached_property(lambda self: self.hid)\no@ = C@(); o@.hid = 1.0",
        "o@.g",
        "o@.hid = v; vars(o@).pop('g', None)",
    ),
    "shadowed built-in": ("def f@(): return pow(1.0, 1)", "f@()", "globals()['pow'] = lambda *_: v"),
    "module": ("m@ = types.ModuleType('settings'); m@.g = 1.0", "m@.g"),
    "module in a list": ("m@ = [types.ModuleType('settings')]; m@[0].g = 1.0", "m@[0].g"),
    "module called code": (
        "m@ = types.ModuleType('code.helpers'); m@.__file__ = 'code/helpers.py'; exec('g = 1.0; f = lambda: g', vars(m@))",
        "m@.f()",
        "m@.g = v",
    ),
    "import": ("sys.hybrid_test@ = 1.0\ndef f@():\n import sys\n return sys.hybrid_test@", "f@()", "sys.hybrid_test@ = v"),
    "eval": ("G@ = 1.0", "eval('G@')", "globals()['G@'] = v"),
    "globals": ("G@ = 1.0", "globals()['G@']"),
    "environment": ("os.environ['HYBRID_TEST@'] = '1'", "float(os.environ['HYBRID_TEST@'])", "os.environ['HYBRID_TEST@'] = str(v)"),
    "configparser": (
        "o@ = configparser.ConfigParser(); o@['a'] = {'g': '1'}",
        "o@.getfloat('a', 'g')",
        "o@['a']['g'] = str(v)",
    ),
    "argparse": ("o@ = argparse.Namespace(g=1.0)", "o@.g"),
    "context variable": ("o@ = contextvars.ContextVar('g', default=1.0)", "o@.get()", "o@.set(v)"),
    "thread-local": ("o@ = threading.local(); o@.g = 1.0", "o@.g"),
    "file": ("o@ = io.StringIO('1.0')", "float(o@.getvalue())", "o@.seek(0); o@.truncate(); o@.write(str(v))"),
    "array": ("o@ = np.ones(3)", "float(o@[1])", "o@[1] = v"),
    "array as a tensor": ("o@ = np.ones(1, 'f')", "hy.tensor(o@)", "o@[0] = v"),
    "shared array": ("o@ = np.ones(1, 'f'); t@ = hy.from_numpy(o@)", "t@", "o@[0] = v"),
    "bytearray": ("o@ = bytearray([4])", "o@[0] / 4", "o@[0] = int(4 * v)"),
    "length": ("o@ = [0] * 4", "len(o@) / 4", "o@[:] = [0] * int(4 * v)"),
    "set": ("o@ = {1.0}", "max(o@)", "o@.clear(); o@.add(v)"),
    "deque": ("o@ = collections.deque([1.0], 1)", "o@[0]", "o@.append(v)"),
    "order": ("o@ = collections.OrderedDict(a=1.0, b=2.0)", "list(o@.values())[0]", "o@.move_to_end('ab'[v < 1.4])"),
    "defaultdict": ("o@ = collections.defaultdict(lambda: 1.0)", "o@.default_factory()", "o@.default_factory = lambda: v"),
    "UserDict": ("o@ = collections.UserDict(k=1.0)", "o@['k']"),
    "UserList to hybrid": ("o@ = collections.UserList([1.0])", "hy.tensor(o@).float()", "o@[0] = v"),
    "ChainMap": ("d@ = {'k': 1.0}; o@ = collections.ChainMap({}, d@)", "o@['k']", "d@['k'] = v"),
    "view": ("d@ = {'k': 1.0}; o@ = d@.values()", "sum(o@)", "d@['k'] = v"),
    "proxy": ("d@ = {'k': 1.0}; o@ = types.MappingProxyType(d@)", "o@['k']", "d@['k'] = v"),
    "exception": ("o@ = ValueError(1.0)", "o@.args[0]", "o@.args = (v,)"),
    "generator": ("d@ = [1.0]; o@ = (d@[0] for _ in itertools.count())", "next(o@)", "d@[0] = v"),
    "tensor": ("t@ = hy.ones(1)", "t@", "t@.fill_(v)"),
    "new tensor": ("o@ = [hy.ones(1)]", "o@[0]", "o@[0] = hy.full((1,), v)"),
    "tensor data": ("t@ = hy.ones(1)", "t@", "t@.data = hy.full((1,), v)"),
    "tensor item": ("t@ = hy.ones(1)", "t@.item()", "t@.fill_(v)"),
    "tensor index": ("t@ = hy.arange(9.0) / 4; o@ = [4]", "t@[o@[0]]", "o@[0] = int(4 * v)"),
    "gradient": ("t@ = hy.ones(1, requires_grad=True); t@.grad = hy.ones(1)", "t@.grad", "t@.grad = hy.full((1,), v)"),
    "complex": ("z@ = hy.complex(hy.ones(1), hy.zeros(1))", "hy.view_as_real(hy.fft.fft(z@)).sum()", "z@.real.fill_(v)"),
    "sparse": ("o@ = [hy.eye(1).to_sparse()]", "hy.sparse.mm(o@[0], hy.ones(1, 1))", "o@[0] = (hy.eye(1) * v).to_sparse()"),
    "layer": ("o@ = nn.LeakyReLU(1.0)", "-o@(-hy.ones(1))", "o@.negative_slope = v"),
    "mode": ("o@ = nn.Module()", "(1.0 if o@.training else 2.0)", "o@.train(v < 1.4)"),
    "hook": ("o@ = nn.Identity()", "o@(hy.ones(1))", "o@.register_forward_hook(lambda *_: hy.full((1,), v))"),
    "forward": ("o@ = nn.Identity()", "o@(hy.ones(1))", "o@.forward = lambda x: x * v"),
    "child": ("o@ = nn.Sequential(nn.Identity())", "o@(-hy.ones(1)).abs()", "o@[0] = nn.LeakyReLU(v)"),
    "rate": ("", "10 * optimizer.param_groups[0]['lr']", "optimizer.param_groups[0]['lr'] = v / 10"),
    "rate by its group": ("g@ = optimizer.param_groups[0]", "10 * g@['lr']", "g@['lr'] = v / 10"),
    "custom gradient": (
        "class C@(hy.autograd.Function):\n g = 1.0\n forward = staticmethod(lambda ctx, x: x * 1)\n"
        " backward = staticmethod(lambda ctx, d: d * C@.g)",
        "C@.apply(model.bias).sum().cos()",
        "C@.g = v",
    ),
    "decorated": ("G@ = 1.0\nf@ = hy.no_grad()(lambda: G@)", "f@()", "globals()['G@'] = v"),
    "inner step": ("G@ = 1.0\nf@ = wrap(lambda: hy.ones(1) * G@)", "f@()", "globals()['G@'] = v"),
    "partial's attribute": ("f@ = functools.partial(max); f@.g = 1.0", "f@.g"),
    "decorated function's attribute": ("f@ = hy.no_grad()(lambda: 1); f@.g = 1.0", "f@.g"),
    "OrderedDict's attribute": ("o@ = collections.OrderedDict(); o@.g = 1.0", "o@.g"),
    "generator's attribute": ("o@ = hy.Generator(); o@.g = 1.0", "o@.g"),
    "number's attribute": ("class C@(np.float64): pass\no@ = C@(1); o@.g = 1.0", "o@.g"),
    "missing attribute": ("def h@(): pass\ndef f@():\n try: return h@.g\n except AttributeError: return 1.0", "f@()", "h@.g = v"),
    "name": ("class C@: pass", "len(C@.__name__) / 2", "C@.__name__ = 'x' * int(4 * v)"),
    "module's text": ("class C@(nn.Module):\n def __init__(s, hid=0): s.hid = hid\no@ = C@(1.0)", "len(str(o@)) / 9", "o@.hid = v / 3"),
    "optimizer's state": ("", "10 * optimizer.state_dict()['param_groups'][0]['lr']", "optimizer.param_groups[0]['lr'] = v / 10"),
    "groups": (
        "p@, q@ = hy.ones(1).requires_grad_(), hy.ones(1).requires_grad_(); a@, b@ = {'params': [p@, q@]}, {'params': [], 'lr': 0.5}\n"
        "optimizer.add_param_group(a@); optimizer.add_param_group(b@)",
        "(p@ * q@).tanh()",
        "a@['params'][1:], b@['params'][:] = ([], [q@]) if v > 1 else ([q@], [])",
    ),
    "array argument": ("extra['a@'] = np.arange(3, dtype='f')", "float(extra['a@'].std())", "extra['a@'][0] = v"),
    "array in a data class": (
        "extra['b@'] = dataclasses.make_dataclass('B', ['x'])(np.ones(1, 'f'))",
        "hy.tensor(extra['b@'].x)",
        "extra['b@'].x = np.full(1, v, 'f')",
    ),
    "private slot": (
        "class C@(dict):\n __slots__ = '__g'\n def s(o, v): o.__g = v\n def f(o): return o.__g\nextra['b@'] = C@(); extra['b@'].s(1.0)",
        "extra['b@'].f()",
        "extra['b@'].s(v)",
    ),
    "argument": ("extra['g@'] = 1.0", "extra['g@']"),
    "argument's attribute": ("extra['o@'] = Box(); extra['o@'].g = 1.0", "extra['o@'].g"),
}  # fmt: skip

# Each effect: its setup, a statement that comes after `backward`, and an expression for what it has left behind.
EFFECTS = {
    "append": ("o@ = []", "o@.append(loss.detach())", "o@"),
    "append item": ("o@ = []", "o@.append(loss.item())", "o@"),
    "counter": ("o@ = Box(); o@.n = 0", "o@.n += 1", "o@.n"),
    "global counter": ("G@ = 0\ndef f@():\n global G@\n G@ += 1", "f@()", "G@"),
    "keep": ("o@ = Box()", "o@.last = loss", "o@.last"),
    "keep the input": ("o@ = Box()", "o@.last = x", "o@.last"),
    "keep and drop": ("o@ = Box(); o@.t = None", "o@.t = loss * 2; loss = o@.t / 2; o@.t = None", "o@.t is None"),
    "total": ("o@ = {'t': hy.zeros(())}", "o@['t'] += loss.detach()", "o@['t']"),
    "total with history": ("o@ = {'t': hy.zeros(())}", "o@['t'] += loss", "o@['t']"),
    "new total": ("o@ = {'t': 0}", "o@['t'] = o@['t'] + loss.detach()", "o@['t']"),
    "argument total": ("extra['t@'] = hy.zeros(())", "extra['t@'] = extra['t@'] + loss.detach()", "extra['t@']"),
    "argument in place": ("extra['t@'] = hy.zeros(2)", "extra['t@'][1] += loss.detach()", "extra['t@']"),
    "argument list": ("extra['l@'] = []", "extra['l@'].append(1)", "len(extra['l@'])"),
    "ring": ("t@ = hy.zeros(3); o@ = [0]", "t@[o@[0] % 3] = loss.detach(); o@[0] += 1", "t@"),
    "ring on tensors": ("t@ = hy.zeros(3); n@ = hy.tensor(0)", "t@[n@ % 3] = loss.detach(); n@.add_(1)", "t@"),
    "hidden": ("o@ = nn.Module(); o@.register_buffer('h', hy.zeros(2))", "o@.h = 0.9 * o@.h + out.detach()[0]", "o@.h"),
    "first use": ("o@ = {}", "o@.setdefault('t', hy.zeros(())).add_(loss.detach())", "o@['t']"),
    "data": ("t@ = hy.zeros(2)", "t@.data = t@.data + out.detach()[0]", "t@"),
    "array": ("o@ = np.zeros(2, 'f')", "o@[:] += out.detach().numpy()[0]", "o@"),
    "write to an array": ("o@ = np.zeros(2, 'f'); t@ = hy.from_numpy(o@); s@ = []", "t@.add_(1); s@.append(o@[0])", "s@"),
    "reused array": (
        "o@ = np.zeros(2, 'f'); t@ = hy.from_numpy(o@); s@ = hy.zeros(2)",
        "o@[0] += 1; first = t@ * 2; o@[1] += 1; s@.add_(first + t@)",
        "s@",
    ),
    "array of a result": ("o@ = []", "y = out.detach() * 1; y.numpy()[0] = 7; o@.append(y * 2)", "o@"),
    "two on one array": (
        "o@ = np.zeros(2, 'f'); a@, b@ = hy.from_numpy(o@), hy.from_numpy(o@); s@ = hy.zeros(2)",
        "a@.add_(1); s@.add_(b@)",
        "s@",
    ),
    "branch": ("t@ = hy.zeros(())", "t@.add_(1 if x.sum() > 0 else -2)", "t@"),
    "mask": ("t@ = hy.zeros(())", "t@.add_(x[0][x[0] > 0].sum())", "t@"),
    "schedule": ("o@ = hy.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)", "o@.step()", "o@.get_last_lr()"),
    "set the rate": ("", "optimizer.param_groups[0]['lr'] *= 0.95", "optimizer.param_groups[0]['lr']"),
    "count of steps": ("t@ = hy.zeros(())", "t@.add_(optimizer.state[model.bias].get('step', 0))", "t@"),
    "mode": ("o@ = nn.Module()", "o@.train(not o@.training)", "o@.training"),
    "freeze": ("t@ = hy.ones(1)", "t@.requires_grad_(not t@.requires_grad)", "t@.requires_grad"),
    "draw": ("t@ = hy.zeros(2)", "t@.add_(hy.rand(2))", "t@"),
    "seed": ("t@ = hy.zeros(2); g@ = hy.Generator()", "t@.add_(hy.rand(2, generator=g@.manual_seed(3)))", "t@"),
    "Python's draw": ("t@ = hy.zeros(()); g@ = random.Random(0)", "t@.add_(g@.random())", "t@"),
    "NumPy's draw": ("t@ = hy.zeros(()); g@ = np.random.default_rng(0)", "t@.add_(g@.random())", "t@"),
    "iterator": ("t@ = hy.zeros(()); g@ = itertools.cycle([1, 2, 5])", "t@.add_(next(g@))", "t@"),
    "loader": (
        "t@ = hy.zeros(2); g@ = iter(hy.utils.data.DataLoader(hy.utils.data.TensorDataset(hy.arange(99.0)), 2))",
        "t@.add_(next(g@)[0])",
        "t@",
    ),
    "hook": ("o@ = []; model.register_forward_hook(lambda m, i, y: o@.append(y))", "pass", "o@"),
    "print": ("o@ = io.StringIO()", "print(f'{loss:.2f}'[:1], file=o@)", "len(o@.getvalue())"),
    "decorated function's counter": ("f@ = hy.no_grad()(lambda: 1); f@.n = 0", "f@.n += 1", "f@.n"),
    "sorted array": ("extra['a@'] = -np.arange(4.0)", "extra['a@'].sort()", "extra['a@']"),
    "new optimizer": ("", "hy.optim.Adam(model.parameters(), 0.01).step()", "0"),
    "new generator": ("t@ = hy.zeros(2)", "t@.add_(hy.rand(2, generator=hy.Generator()))", "t@"),
    "argument's data": ("extra['t@'] = hy.arange(9.0)[:3]", "extra['t@'].data = extra['t@'].data[::-1][::-1]", "extra['t@']"),
    "thread": (
        "t@, s@ = hy.zeros(()), hy.zeros(())",
        "y = t@ * 2; h = threading.Thread(target=lambda: t@.add_(1)); h.start(); h.join(); s@.add_(y + t@)",
        "s@",
    ),
    "other context": ("t@, s@ = hy.zeros(2), hy.zeros(2); f@ = wrap(t@.add_)", "y = t@ * 2; contextvars.Context().run(f@, 1); s@.add_(y + t@)", "s@"),
    "caught": ("t@ = hy.zeros(())\ndef f@():\n try:\n  t@.add_(1); t@.view(3)\n except ValueError: t@.mul_(1.5)", "f@()", "t@"),
}  # fmt: skip

PRELUDE = """
import argparse, collections, configparser, contextvars, dataclasses, enum, functools, io, itertools, operator, os
import random, sys, threading, types, weakref
import numpy as np
import hybrid as hy
from hybrid import nn
class Box: pass
model, extra = nn.Linear(3, 2), {}
optimizer = hy.optim.SGD(model.parameters(), 0.1, momentum=0.5)
"""
CALLS = 24


def source(settings, effects):
    """A script with `step(x, extra)`, `change(number, v)` and `left()`."""
    rows = [*map(SETTINGS.get, settings), *map(EFFECTS.get, effects)]
    rows = [[part.replace("@", str(number)) for part in row] for number, row in enumerate(rows)]
    reads, acts = rows[: len(settings)], rows[len(settings) :]
    lines = [PRELUDE, *(row[0] for row in rows), "def step(x, extra):", " optimizer.zero_grad()", " out = model(x)"]
    lines += [" loss = out.tanh().mean()", *(f" loss = (loss * ({row[1]})).sum()" for row in reads), " loss.backward()"]
    lines += [" optimizer.step()", *(f" {row[1]}" for row in acts), " return loss", "def change(number, v):", " pass"]
    lines += [f" if number == {number}: {row[2] if row[2:] else row[1] + ' = v'}" for number, row in enumerate(reads)]
    return "\n".join([*lines, f"def left(): return [{', '.join(row[2] for row in acts)}]"])


def numbers(value):
    if isinstance(value, list | tuple):
        return [number for each in value for number in numbers(each)]
    return np.ravel(value.detach().numpy() if isinstance(value, hy.Tensor) else value).astype(float).tolist()


def history(script, changes, wrap):
    """Every number that the calls give or leave behind, and the step."""
    hy.manual_seed(0)
    space, seen = {"wrap": wrap, "__name__": "script"}, []
    exec(compile(script, "script.py", "exec"), space)
    step, data = wrap(space["step"]), hy.randn(CALLS * 4, 3)
    for call in range(CALLS):
        for number, value in changes.get(call, ()):
            space["change"](number, value)
        loss = step(data[4 * call : 4 * call + 4], space["extra"])
        seen.append(numbers([loss, space["left"](), *space["model"].parameters(), space["model"].weight.grad]))
    for name in [name for name in os.environ if name.startswith("HYBRID_TEST")]:
        del os.environ[name]
    return seen, step


def check(settings, effects, changes):
    """`changes` has, for a call's number, the settings to change before it. Gives the compiled step."""
    script = source(settings, effects)
    (expected, _), (found, step) = history(script, changes, lambda f: f), history(script, changes, hy.jit)
    for call, pair in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5, err_msg=f"call {call} of\n{script}\n{step.reasons}")
    assert not any("something else" in reason for reason in step.reasons), script
    return step


def check_seed(seed):
    rng = random.Random(seed)
    settings = rng.sample(sorted(SETTINGS), rng.randint(1, 3))
    effects = rng.sample(sorted(EFFECTS), rng.choice([0, 0, 1, 1, 2]))
    changes = {}
    for _ in range(rng.randint(1, 4)):
        change = rng.randrange(len(settings)), rng.choice([0.5, 1.0, 1.5, 2.0])
        changes.setdefault(rng.randrange(1, CALLS), []).append(change)
    return check(settings, effects, changes)


if __name__ == "__main__":
    wrong = fast = 0
    seeds = range(*map(int, sys.argv[1:3]))
    for seed in seeds:
        try:
            fast += check_seed(seed).traces < CALLS
        except Exception as error:
            wrong += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{len(seeds)} steps, {fast} of them on the fast path at times; {wrong} wrong")
    sys.exit(bool(wrong))
