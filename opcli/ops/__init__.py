"""The operators. Each folder here declares one as `OPERATOR`; nothing else lists them."""

import importlib
import pkgutil
from functools import cache

from opcli.errors import InputError
from opcli.ops.declare import Operator


def _folders() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def _declared_in(folder: str) -> Operator:
    return importlib.import_module(f"{__name__}.{folder}").OPERATOR


@cache
def operators() -> tuple[Operator, ...]:
    return tuple(map(_declared_in, _folders()))


@cache
def find(name: str) -> tuple[Operator, bool]:
    """The operator that answers to `name`, and whether the name asks for its gradient."""
    spelling = name.lower().replace("_", "-")
    folder = spelling.removesuffix("-grad").replace("-", "_")
    for operator in [_declared_in(folder)] if folder in _folders() else operators():  # importing all takes a while
        if spelling.removesuffix("-grad") in (operator.name, *operator.aliases):
            return operator, spelling.endswith("-grad")
    names = ", ".join(operator.name for operator in operators())
    raise InputError(f"there is no operator {name!r}. The operators are {names}")
