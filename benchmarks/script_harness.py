"""Runs one script for `scripts.py`: notes its losses, stands in for its downloads, and on request pins its draws."""

import contextlib
import functools
import importlib
import io
import itertools
import json
import math
import os
import random
import runpy
import sys
import types
import weakref
from pathlib import Path
from typing import Any

import numpy as np


def stand_in_for_downloads(source: str) -> None:
    if "cora_url" in source:
        import requests

        requests.get = lambda *_, **__: contextlib.nullcontext(types.SimpleNamespace(raw=open("cora.tgz", "rb")))  # noqa: SIM115
    if "CIFAR10(" in source:
        import torchvision

        torchvision.datasets.cifar.check_integrity = lambda *_: True
        os.popen = lambda *_: io.StringIO("24 80")  # its progress bar asks for the terminal's size
    if "Vgg16(" in source:
        import torchvision

        @functools.wraps(torchvision.models.vgg16)
        def untrained_features(**_: Any) -> Any:
            features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"][:14])
            return torchvision.models.vgg.nn.ModuleDict({"features": features})

        torchvision.models.vgg16 = torchvision.models._api.BUILTIN_MODELS["vgg16"] = untrained_features


def pin_weights(lib: Any) -> None:
    """A parameter gets values that depend on its shape alone, when a module or an optimizer first meets it."""
    seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def pin(parameters: Any) -> None:
        for each in parameters:
            if id(each) not in seen:
                seen[id(each)], shape = each, tuple(each.shape)
                values = np.random.default_rng(shape).uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:]))
                each.data.copy_(lib.from_numpy(values))

    call, make = lib.nn.Module.__call__, lib.optim.Optimizer.__init__

    def pinning_call(module: Any, *args: Any, **options: Any) -> Any:
        pin(module.parameters())
        if isinstance(vars(module).get("dropout"), float):  # as in attention
            module.dropout = 0.0
        return call(module, *args, **options)

    def pinning_make(optimizer: Any, *args: Any, **options: Any) -> None:
        make(optimizer, *args, **options)
        pin(each for group in optimizer.param_groups for each in group["params"])

    lib.nn.Module.__call__, lib.optim.Optimizer.__init__ = pinning_call, pinning_make


def pin_draws(lib: Any, source: str) -> None:
    """The script's own draws come from NumPy. Dropout, shuffling and augmentation are off."""
    numpy, folder = np.random.default_rng(0), os.getcwd()
    random.seed(0)

    def normal(shape: Any) -> Any:
        return lib.from_numpy(numpy.standard_normal(tuple(shape), "f"))

    def for_script(name: str, pinned: Any) -> None:
        original = getattr(lib, name)

        def draw(*args: Any, **options: Any) -> Any:
            own = os.path.abspath(sys._getframe(1).f_code.co_filename).startswith(folder)
            return (pinned if own else original)(*args, **options)

        setattr(lib, name, draw)

    for_script("randn", lambda *shape, **_: normal(shape))
    for_script("randn_like", lambda x: normal(x.shape))
    for_script("randperm", lambda count, **_: lib.from_numpy(numpy.permutation(count)))
    for_script("randint", lambda high, size, **_: lib.from_numpy(numpy.integers(high, size=size)))
    lib.nn.functional.dropout = lib.nn.functional.dropout2d = lambda x, *_, **__: x
    lib.nn.Dropout.forward = lib.nn.Dropout2d.forward = lambda _, x: x
    lib.utils.data.RandomSampler.__iter__ = lambda self: itertools.islice(
        itertools.cycle(range(len(self.data_source))), len(self)
    )
    if "distributions" in source:
        kinds = importlib.import_module(f"{lib.__name__}.distributions")
        kinds.Categorical.sample = lambda self: (self.logits + normal(self.logits.shape)).argmax(-1)
        kinds.Normal.rsample = lambda self: self.loc + self.scale * normal(self.loc.shape)
    if "gymnasium" in source:
        import gymnasium

        gymnasium.Space.np_random = numpy
    if "transforms.Random" in source:
        from torchvision import transforms

        transforms.RandomHorizontalFlip.forward = lambda _, image: image
        corner = staticmethod(lambda *_: (0, 0, 32, 32))
        transforms.RandomCrop.get_params = transforms.RandomResizedCrop.get_params = corner


def main(library: str, pinned: str, steps: str, report: str, *command: str) -> None:
    lib, source, losses = importlib.import_module(library), Path(command[0]).read_text("utf-8"), []
    stand_in_for_downloads(source)
    if int(pinned):
        pin_weights(lib)
        pin_draws(lib, source)
    backward = lib.Tensor.backward

    def noting_backward(loss: Any, *args: Any, **options: Any) -> None:
        if len(losses) == int(steps) > 0:
            sys.exit(0)
        losses.append(loss.item())
        backward(loss, *args, **options)

    lib.Tensor.backward = noting_backward
    sys.argv, sys.path[0] = list(command), str(Path(command[0]).parent.resolve())
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        Path(report).write_text(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
