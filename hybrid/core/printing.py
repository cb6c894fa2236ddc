"""How tensors print."""

from __future__ import annotations

import sys
from typing import Any

from hybrid.ir.base.errors import ArgumentError

_PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4},
    "short": {"precision": 2, "edgeitems": 2},
    "full": {"precision": 4, "threshold": sys.maxsize},
}
options = dict(_PROFILES["default"])  # for `np.array2string`


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Sets how tensors print. A profile ("default", "short" or "full") first resets all the other options."""
    if profile is not None:
        if profile not in _PROFILES:
            raise ArgumentError(f"profile: expected one of {', '.join(_PROFILES)}, got {profile!r}")
        options.clear()
        options.update(_PROFILES[profile])
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "max_line_width": linewidth}
    options.update({name: value for name, value in given.items() if value is not None})
    options["suppress_small"] = sci_mode is False
    options["formatter"] = {"float_kind": f"{{:.{options['precision']}e}}".format} if sci_mode else None
