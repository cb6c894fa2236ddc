"""Checked values out of a configuration or a GGUF file's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.text.files.tensor_data import DataFile

MAX_JSON_BYTES = 1 << 26
MAX_LAYERS = 1 << 10
MAX_HEAD_SIZE = 1 << 14


class Settings:
    """A value of None counts as absent. Where there is no default, the value must be present."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self.source, self.prefix = values, source, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def fail(self, key: str, expected: str) -> NoReturn:
        found = "is missing" if self.get(key) is None else f"is {self.get(key)!r:.80}"
        raise FormatError(f"{self.source}: {self.prefix}{key} {found}; expected {expected}")

    def refuse(self, key: str, hint: str = "") -> NoReturn:
        raise UnsupportedError(f"{self.source}: {self.prefix}{key}={self.get(key)!r:.80} is not supported{hint}")

    def only(self, key: str, *harmless: object) -> None:
        """Refuses a setting that would change the results."""
        if self.get(key) not in (None, *harmless):
            self.refuse(key)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            self.fail(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not _is_positive(value := self.get(key, default)):
            self.fail(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        """Files write 0 for a setting that is off."""
        return self.number(key) if self.get(key) else None

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            self.fail(key, f"{length} positive numbers")
        return tuple(map(float, values))

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            self.fail(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            self.fail(key, "text")
        return value

    def items(self, key: str) -> list[Any]:
        if not isinstance(values := self.get(key, []), list):
            self.fail(key, "a list")
        return values

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(values := self.get(key, {}), dict):
            self.fail(key, "an object")
        return values


def read_settings(path: Path) -> Settings:
    file = DataFile(path)
    if file.size > MAX_JSON_BYTES:
        raise FormatError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        values = json.loads(file.read(0, file.size).tobytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is no valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise FormatError(f"{path} holds no JSON object")
    return Settings(values, str(path))


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-38 < value < 1e38
