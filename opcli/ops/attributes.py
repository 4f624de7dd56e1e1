"""An operator's attribute, and how a value from a flag, an argument or a file becomes one of its type."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcli.errors import Either, InputError, Option, Words
from opcli.host import Array, plain

TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


def _convert(kind: type, value: Any) -> Any:
    if kind is list:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items]
    if isinstance(value, str):
        value = value.strip(" \t\r\n\0")
        if kind in (bool, str):
            return TRUTHS[value.lower()] if kind is bool else value
        with contextlib.suppress(ValueError):
            return kind(value)
        value = float(value)
    if kind is str or (kind is not float and kind(value) != value):
        raise ValueError(value)
    return kind(value)


@dataclass(frozen=True)
class Attribute:
    name: str
    type: type
    default: Any
    help: str
    choices: Mapping[str, str] = field(default_factory=dict)
    """Each spelling in upper case, and the value that it stands for."""
    least: float = -math.inf
    most: float | None = None
    """The upper limit of a real number. With one, NaN is refused too."""
    required: bool = False
    """Whether every job needs it, and not only one with certain tensors."""
    from_files: bool = True
    affects_result: bool = False
    """Unless it has its default value, an operator that does not take it refuses it."""
    derive: Callable[[Array], Any] | None = None
    """Its value when none is given, from the first labels that count. Such an attribute is no part of a plan."""

    @property
    def flag(self) -> str:
        return Option(self.name).flag

    def parse(self, given: Any, where: Words) -> Any:
        """`where` says where `given` comes from, for a refusal."""

        def refusal(wanted: str) -> InputError:
            return InputError(where, f" is {given!r}, but it must be {wanted}")

        try:
            value = _convert(self.type, plain(given))
        except (ValueError, TypeError, KeyError, OverflowError):
            raise refusal(WANTED[self.type]) from None
        if self.choices:
            if value.upper() not in self.choices:
                raise refusal(f"one of {', '.join(self.choices)}")
            return self.choices[value.upper()]
        if self.type is int and not max(self.least, -(2**63)) <= value < 2**63:
            raise refusal(f"at least {self.least}" if -(2**63) <= value < 2**63 else "within 64 bits")
        if self.most is not None and not (self.least <= value <= self.most and math.isfinite(value)):
            limits = f"from {self.least:g} to {self.most:g}" if self.most < math.inf else f"at least {self.least:g}"
            raise refusal(limits if math.isfinite(value) else "finite")
        return value

    def from_flag(self, given: Any) -> Any:
        if type(given) is self.type is int and self.least <= given and abs(given) < 2**63:
            return given  # quickly, as a seed comes with each call
        return self.parse(given, Either(f"{self.name} ({self.flag})", self.name))
