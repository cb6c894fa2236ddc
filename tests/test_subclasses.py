"""What users' subclasses of modules, optimizers, schedules and data sets rely on. Each case also runs on PyTorch."""

import collections
import copy
import dataclasses
import functools
import pickle
import types

import pytest
import torch

import hybrid as hy
from hybrid import nn
from tests.layer_table import LAYERS, RARE_LAYERS
from tests.peers import assert_close, twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = []


def case(function):
    CASES.append(function)
    return function


def listed(state):
    return [(name, value.tolist() if hasattr(value, "tolist") else value) for name, value in state.items()]


def holder(lib, base=None, **members):
    module = (base or lib.nn.Module)()
    for name, value in members.items():
        setattr(module, name, value)
    return module


def parameter(lib, *values):
    return lib.nn.Parameter(lib.tensor(values, dtype=lib.float64))


def descend(optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(each.square().sum() for group in optimizer.param_groups for each in group["params"]).backward()
        optimizer.step()
    return [round(each.item(), 9) for group in optimizer.param_groups for each in group["params"]]


@case
def private_names_of_a_module(lib):
    model = holder(lib, lib.nn.Identity, w=parameter(lib, 1), _hooks=[1], _training=False, _state={}, _slots=3)
    return model(2), model.training, model.train()._training, listed(model.state_dict()), model._slots


@case
def state_dict_of_a_child(lib):
    class Child(lib.nn.Module):
        def state_dict(self, *args, **options):
            state = super().state_dict(*args, **options)
            del state[options["prefix"] + "frozen"]
            return state

    return listed(holder(lib, a=holder(lib, Child, w=parameter(lib, 1), frozen=parameter(lib, 2))).state_dict())


@case
def saving_and_loading_hooks(lib):
    class Child(lib.nn.Module):
        _version = 2

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "half"] = self.w.detach() / 2

        def _load_from_state_dict(self, state, prefix, metadata, *others):
            state[prefix + "w"] = state.pop(prefix + "half") * metadata.get("version", 100)
            super()._load_from_state_dict(state, prefix, metadata, *others)
            self.derived = self.w.item() + 1

    source, target = (holder(lib, a=holder(lib, Child, w=parameter(lib, value))) for value in (6, 0))
    state = source.state_dict()
    return tuple(target.load_state_dict(state)), listed(state), target.a.w.item(), target.a.derived


@case
def extra_state(lib):
    class Child(lib.nn.Module):
        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    source, target = (holder(lib, a=holder(lib, Child, seen=seen)) for seen in (7, 0))
    target.load_state_dict(source.state_dict())
    return target.a.seen, tuple(target.load_state_dict({"a.b": 1, "c.d": 2}, strict=False).missing_keys)


@case
def conversion_hook(lib):
    class Child(lib.nn.Module):
        def _apply(self, fn):
            self.table = fn(self.table)
            return super()._apply(fn)

    return holder(lib, a=holder(lib, Child, table=lib.ones(1))).double().a.table.dtype == lib.float64


@case
def listing_hooks(lib):
    class Closed(lib.nn.Module):
        def named_modules(self, memo=None, prefix="", remove_duplicate=True):
            yield prefix, self

    model = holder(lib, a=holder(lib, Closed, w=parameter(lib, 1), inner=lib.nn.Linear(1, 1)))
    return [name for name, _ in model.named_parameters()]


@case
def the_three_tables(lib):
    model = holder(lib, w=parameter(lib, 1), first=lib.nn.Linear(1, 1, bias=False))
    model.register_buffer("b", lib.zeros(1))
    before = model._buffers["b"].item(), list(model._parameters), list(model.first._parameters), list(model._modules)
    model._buffers["b"], model._parameters["w"] = lib.ones(1), model.w * 3
    model._modules["second"], model._buffers["new"] = holder(lib, v=parameter(lib, 4)), lib.ones(1)
    del model._modules["first"]
    return before, model.b.item(), model.w.item(), hasattr(model, "first"), listed(model.state_dict())


@case
def modules_kept_out_of_the_tree(lib):
    class Model(lib.nn.Module):
        @functools.cached_property
        def lazy(self):
            return lib.nn.Linear(1, 1)

    model = Model()
    model.__dict__["teacher"] = lib.nn.Linear(1, 1)
    object.__setattr__(model, "shared", parameter(lib, 1))
    return model.eval().lazy.training, model.teacher.training, list(model.state_dict()), list(model.parameters())


@case
def a_wrapper_that_forwards_attributes(lib):
    class Wrapper(lib.nn.Module):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    return holder(lib, Wrapper, inner=lib.nn.Linear(2, 3)).out_features


@case
def initial_values_of_subclasses(lib):
    def filled(base, method, *arguments):
        def fill(self):
            for each in self.parameters():
                lib.nn.init.constant_(each, 0.5)

        return listed(type("Mine", (getattr(lib.nn, base),), {method: fill})(*arguments).state_dict())

    norms = [filled(base, "reset_parameters", 2) for base in ("LayerNorm", "RMSNorm", "BatchNorm1d")]
    return norms, filled("GroupNorm", "reset_parameters", 1, 2), filled("MultiheadAttention", "_reset_parameters", 1, 1)


@case
def a_slice_keeps_its_class(lib):
    class Residual(lib.nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    return Residual(lib.nn.ReLU(), lib.nn.Tanh())[:1](lib.ones(1)).item()


@case
def private_names_of_an_optimizer(lib):
    class Mine(lib.optim.Adam):
        _update = _check = _parameters = _rule = _numbers = _form = _moments = None

    return descend(Mine([parameter(lib, 1)], lr=0.1), 2)


@case
def a_group_that_is_edited_later(lib):
    group = {"params": [parameter(lib, 1)]}
    optimizer = lib.optim.SGD([group], lr=0.1)
    group["lr"] = 0.25
    return descend(optimizer), group["momentum"]


@case
def a_group_that_is_added_later(lib):
    schedules, rates = lib.optim.lr_scheduler, []
    for make, arguments in (
        (lambda optimizer: schedules.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.004), [1.0]),
        (lambda optimizer: schedules.StepLR(optimizer, 1, 0.5), []),
    ):
        schedule = make(optimizer := lib.optim.SGD([parameter(lib, 1)], lr=0.1))
        optimizer.add_param_group({"params": [parameter(lib, 1)], "lr": 0.5})
        for _ in range(3):
            schedule.step(*arguments)
        rates.append([round(group["lr"], 9) for group in optimizer.param_groups])
    return rates


@case
def a_state_that_is_held_over_a_step(lib):
    optimizer = lib.optim.Adam([parameter(lib, 1)], lr=0.1)
    descend(optimizer)
    held = optimizer.state_dict()
    descend(optimizer, 2)
    other = lib.optim.Adam([parameter(lib, 1)])
    other.load_state_dict(held)
    return int(held["state"][0]["step"]), descend(other)


@case
def an_optimizers_own_state(lib):
    class Mine(lib.optim.Optimizer):
        def __setstate__(self, state):
            super().__setstate__(state)
            for group in self.param_groups:
                group.setdefault("new", 5)

    source, target = Mine([parameter(lib, 1)], {}), Mine([parameter(lib, 1)], {"new": 1})
    source.state["epochs"] = 3
    target.load_state_dict(source.state_dict())
    return target.state["epochs"], target.param_groups[0]["new"]


@case
def adams_state_in_adamw(lib):
    optimizer = lib.optim.AdamW([parameter(lib, 1)])
    optimizer.load_state_dict(lib.optim.Adam([parameter(lib, 1)], lr=0.1, weight_decay=0.5).state_dict())
    return descend(optimizer, 2)


@case
def momentum_that_starts_late(lib):
    optimizer = lib.optim.SGD([parameter(lib, 1)], lr=0.1, dampening=0.5)
    descend(optimizer, 2)
    optimizer.param_groups[0]["momentum"] = 0.9
    descend(optimizer, 2)
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0].pop("step", None)
    optimizer.load_state_dict(state)
    return descend(optimizer)


@case
def a_schedule_with_a_step_of_its_own(lib):
    class Warm(lib.optim.lr_scheduler.LRScheduler):
        _set = _scaled = _advance = None

        def step(self):
            self.last_epoch += 1
            self.optimizer.param_groups[0]["lr"] = self.last_epoch / 4

    class Counting(lib.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return [self._step_count / 8]

    return [kind(lib.optim.SGD([parameter(lib, 1)])).optimizer.param_groups[0]["lr"] for kind in (Warm, Counting)]


@case
def loading_a_schedule_leaves_a_new_rate(lib):
    optimizer = lib.optim.SGD([parameter(lib, 1)], lr=1.0)
    schedule = lib.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    schedule.step()
    state = schedule.state_dict()
    optimizer.param_groups[0]["lr"] = 8.0
    schedule.load_state_dict(state)
    return optimizer.param_groups[0]["lr"], schedule.get_last_lr(), schedule.step(), schedule.get_last_lr()


@case
def a_schedules_function_with_state(lib):
    class Factor:
        def __init__(self, value):
            self.value = value

        def __call__(self, epoch):
            return self.value

    source, target = (
        lib.optim.lr_scheduler.LambdaLR(lib.optim.SGD([parameter(lib, 1)], lr=1.0), Factor(value)) for value in (2, 3)
    )
    target.load_state_dict(source.state_dict())
    target.step()
    return target.get_last_lr()


@case
def a_data_set_that_fetches_batches(lib):
    data = lib.utils.data

    class Batched(data.Dataset):
        __len__, __getitem__ = lambda self: 4, lambda self, index: index

        def __getitems__(self, indices):
            return [10 * index for index in indices]

    return [[x.tolist() for x in data.DataLoader(each, 2)] for each in (Batched(), data.Subset(Batched(), [3, 1]))]


@case
def types_of_collated_containers(lib):
    samples = [kind(a=1) for kind in (collections.OrderedDict, collections.UserDict, collections.Counter)]
    samples += [collections.defaultdict(list, a=1), types.MappingProxyType({"a": 1}), collections.deque([1]), range(1)]
    batches = [lib.utils.data.default_collate([each, each]) for each in samples]
    return list(map(type, batches)), batches[3]["absent"], lib.utils.data.default_collate([("a", "b"), ("c", "d")])


@case
def converting_a_module_spares_the_tensor_that_a_buffer_came_from(lib):
    module, mean = lib.nn.Module(), lib.tensor([1e6])
    module.register_buffer("mean", mean)
    return module.float().mean is mean, module.half().mean.tolist(), mean.tolist()


@case
def a_module_that_extends_setstate(lib):
    class Mine(lib.nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.copied = True

    twin = copy.deepcopy(Mine(2, 1))
    return twin.copied, list(twin.state_dict())


@case
def a_group_that_a_schedule_has_no_rate_for(lib):
    optimizer = lib.optim.SGD([parameter(lib, 1)], lr=1.0)
    schedule = lib.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    optimizer.add_param_group({"params": [parameter(lib, 1)]})
    with pytest.raises(ValueError):
        schedule.step()


@pytest.mark.parametrize("run", CASES, ids=lambda run: run.__name__)
def test_as_in_pytorch(run):
    assert run(hy) == run(torch)


@pytest.mark.parametrize(
    ("base", "arguments", "method"),
    [
        ("TransformerEncoderLayer", (4, 2, 8, 0.0), "_ff_block"),
        ("TransformerEncoderLayer", (4, 2, 8, 0.0), "_sa_block"),
        ("Conv1d", (4, 4, 1), "_conv_forward"),
    ],
)
def test_a_layers_overridden_part_is_used(base, arguments, method):
    def make(lib):
        def part(self, *inputs, **options):
            return 3 * getattr(getattr(lib.nn, base), method)(self, *inputs, **options)

        return type("Mine", (getattr(lib.nn, base),), {method: part})(*arguments)

    ours, theirs = twins(make)
    assert_close(*(model(lib.arange(32).double().sin().view(2, 4, 4)) for lib, model in ((hy, ours), (torch, theirs))))


def one_of_each(lib):
    layers = [layer.make(lib.nn) for layer in (*LAYERS, *RARE_LAYERS)]
    needed = {"AdaptiveLogSoftmaxWithLoss": (4, 3, [1])}
    names = [name for name in nn.__all__ if name.endswith(("Loss", "List", "Dict"))]
    layers += [getattr(lib.nn, name)(*needed.get(name, ())) for name in names]
    optimizers = [getattr(lib.optim, name)([parameter(lib, 1)]) for name in ("SGD", "Adam", "AdamW", "RMSprop")]
    schedules = {"StepLR": [1], "MultiStepLR": [[1]], "ExponentialLR": [0.5], "LinearLR": [], "LambdaLR": [abs]}
    schedules |= {"CosineAnnealingLR": [1], "CosineAnnealingWarmRestarts": [1], "ReduceLROnPlateau": []}
    made = [getattr(lib.optim.lr_scheduler, name)(optimizers[0], *rest) for name, rest in schedules.items()]
    return [*layers, *optimizers, *made, lib.utils.data.DataLoader([1])]


def test_each_private_name_is_pytorchs_or_tied_to_a_class():
    for ours, theirs in zip(one_of_each(hy), one_of_each(torch), strict=True):
        private = {name for name in dir(ours) if name.startswith("_") and "__" not in name}
        assert private - set(dir(theirs)) == set(), type(ours)


@pytest.mark.parametrize("foreign", [torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(1))])
def test_pytorchs_members_are_refused(foreign):
    for attach in (
        lambda: holder(hy, a=foreign),
        lambda: nn.Sequential(foreign),
        lambda: nn.ModuleDict({"a": foreign}),
    ):
        with pytest.raises(hy.ArgumentError, match="PyTorch's"):
            attach()


@dataclasses.dataclass
class Unannounced(nn.Module):
    """It never calls `super().__init__()`, has no hash, and gives a member a default."""

    head: nn.Module | None = None


def test_a_subclass_need_not_call_init():
    model = Unannounced(nn.Linear(1, 2))
    for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.head.out_features == 2 and list(each.state_dict()) == ["head.weight", "head.bias"]
    copy.copy(model).head = None
    assert len(list(model.parameters())) == 2


def test_a_failed_load_undoes_what_overrides_did():
    class Growing(nn.Module):
        def _load_from_state_dict(self, state, prefix, *others):
            self.table = hy.zeros_like(state[prefix + "table"])
            self.loads.append(1)
            super()._load_from_state_dict(state, prefix, *others)

    model = holder(hy, w=parameter(hy, 1), a=holder(hy, Growing, loads=[]))
    model.a.register_buffer("table", hy.ones(1))
    with pytest.raises(hy.ArgumentError, match="stray"):
        model.load_state_dict({"w": hy.zeros(1), "a.table": hy.zeros(3), "stray": 1})
    assert listed(model.state_dict()) == [("w", [1]), ("a.table", [1])] and model.a.loads == []


def test_a_module_loads_its_own_tensors_under_other_names():
    model = holder(hy, a=parameter(hy, 1), b=parameter(hy, 2))
    model.load_state_dict({"a": model.b, "b": model.a})
    assert listed(model.state_dict()) == [("a", [2]), ("b", [1])]
