"""Mixed precision."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from hybrid.core import casting
from hybrid.core.casting import autocast
from hybrid.ir.base.dtypes import DType, float32
from hybrid.ir.base.errors import ArgumentError, AutogradError
from hybrid.tensors import Tensor

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

_LARGEST_SCALE = 3.4e38  # it must fit in float32


class GradScaler:
    """Scales the loss up, so that float16 gradients do not vanish, and skips the steps in which they overflow.

    For a device that is absent here, such as the default "cuda", it warns and only passes calls on, as PyTorch's does.
    """

    def __init__(
        self,
        device: Any = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = enabled and str(device) in ("cpu", "gpu")
        if enabled and not self._enabled:
            warnings.warn(f"there is no {device} device, so GradScaler is off", stacklevel=2)
        if self._enabled and not backoff_factor < 1 < growth_factor:
            raise ArgumentError(f"expected backoff_factor < 1 < growth_factor, got {backoff_factor}, {growth_factor}")
        self.__state = {
            "scale": float(init_scale),
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "_growth_tracker": 0,
        }
        self.__finite: dict[int, bool] = {}  # for each optimizer whose gradients were unscaled since `update`
        self.__stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """A loss, or a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs.to(float32 if outputs.dtype.itemsize < 4 else None) * self.get_scale()
        return type(outputs)(map(self.scale, outputs))

    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale, as before clipping them. `step` does it otherwise."""
        if not self._enabled:
            return
        if id(optimizer) in self.__finite:
            raise AutogradError("these gradients are unscaled already; call update() first")
        gradients = [x.grad for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
        for each in gradients:
            each.detach().mul_(1 / self.get_scale())
        self.__finite[id(optimizer)] = all(each.isfinite().all() for each in gradients)

    def step(self, optimizer: Any, *args: Any, **options: Any) -> Any:
        """`optimizer.step`, unless a gradient is infinite or NaN."""
        if self._enabled:
            if args or "closure" in options:
                raise ArgumentError("GradScaler.step takes no closure")
            if id(optimizer) in self.__stepped:
                raise AutogradError("this optimizer has stepped already; call update() first")
            if id(optimizer) not in self.__finite:
                self.unscale_(optimizer)
            self.__stepped.add(id(optimizer))
            if not self.__finite[id(optimizer)]:
                return None
        return optimizer.step(*args, **options)

    def update(self, new_scale: Any = None) -> None:
        """Ends an iteration. The scale shrinks after an overflow, and grows after `growth_interval` without one."""
        if not self._enabled:
            return
        state = self.__state
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif not self.__finite:
            raise AutogradError("no gradients were checked; update() comes after step()")
        elif not all(self.__finite.values()):
            state.update(scale=state["scale"] * state["backoff_factor"], _growth_tracker=0)
        else:
            state["_growth_tracker"] = (state["_growth_tracker"] + 1) % state["growth_interval"]
            if not state["_growth_tracker"] and state["scale"] * state["growth_factor"] <= _LARGEST_SCALE:
                state["scale"] *= state["growth_factor"]
        self.__finite, self.__stepped = {}, set()

    def get_scale(self) -> float:
        """The present scale, which is 1 if scaling is off."""
        return self.__state["scale"] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether it scales."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """The scale and its schedule, or nothing if scaling is off."""
        return dict(self.__state) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave."""
        if self._enabled:
            if missing := self.__state.keys() - state_dict.keys():
                raise ArgumentError(f"the state lacks {', '.join(sorted(missing))}; was that scaler off?")
            self.__state = {name: state_dict[name] for name in self.__state}


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorates a `Function`'s forward. Under autocast, `cast_inputs` converts its tensors and turns autocast off."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        casts = cast_inputs is not None and casting.is_autocast_enabled(device_type)
        ctx._autocast = None if casts else casting.active.get()
        with casting.using(ctx._autocast):
            return fwd(ctx, *(casting.converted(args, cast_inputs) if cast_inputs and casts else args))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """Decorates a `Function`'s backward, which then runs with autocast as its `custom_fwd` did."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with casting.using(ctx._autocast):
            return bwd(ctx, *gradients)

    return backward
