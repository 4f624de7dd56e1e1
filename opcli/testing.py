"""`opcli.verify`, for a porter's own tests."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from opcli.errors import InputError, Option

Place: TypeAlias = str | os.PathLike[str]


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def verify(
    operator: str,
    function: Callable[[dict[str, Any], dict[str, Any], str], Mapping[str, Any]],
    *,
    forward: bool = False,
    grad: bool = False,
    dtype: Any = (),
    only: Mapping[str, Any] | str | Iterable[str] = (),
    case: str | Iterable[str] = (),
    extensions: bool = False,
    random: int = 0,
    seed: int = 0,
    on: Place | Iterable[Place] = (),
    expect_fail: str | Iterable[str] = (),
    loosen: float = 1.0,
    keep: Place | None = None,
    jobs: int = 1,
    timeout: float | None = None,
    compat: str | None = None,
    junit: Place | None = None,
    **attributes: Any,
) -> str:
    """Judge a port, and raise `AssertionError` with the report if it fails. Otherwise return the report.

    `function(tensors, attributes, direction)` gets what `opcli.run` takes, and "forward" or "grad". It returns a
    mapping of arrays. The arguments are the flags of `opcli verify`, and one that can be repeated takes a list too.
    `only` may be a mapping, as `{"pooltype": "SUM"}`. The operator's attributes go with `on`.
    """
    from pathlib import Path

    from opcli.checks import verify
    from opcli.checks.port import InProcess
    from opcli.checks.selection import Selection
    from opcli.engine.request import Request
    from opcli.host import FLOAT_TYPES
    from opcli.storage.output import check_report

    __tracebackhide__ = True  # pytest then shows the caller's line
    request = Request(operator, grad=grad, flags=attributes, compat=compat)
    types = [getattr(each, "__name__", str(each)).removeprefix("torch.") for each in _several(dtype)]
    for name in set(types).difference(FLOAT_TYPES):
        raise InputError(Option("dtype", name), f": the types are {', '.join(FLOAT_TYPES)}")
    if not callable(function):
        raise InputError(f"the port must be a function, not a {type(function).__name__}")
    if isinstance(only, Mapping):
        only = [f"{name}={value}" for name, values in only.items() for value in _several(values)]
    if junit:
        check_report(Path(junit))
    chosen = Selection(
        grads=verify.directions(request, forward),
        dtypes=types,
        only=_several(only),
        patterns=_several(case),
        extensions=extensions,
        random=random,
        seed=seed,
        compat=bool(compat),
    )
    judging = verify.Judging(_several(expect_fail), loosen, Path(keep) if keep else None, jobs)
    runs = verify.choose(request, [os.fspath(each) for each in _several(on)], chosen, judging)
    report = verify.verify(InProcess(function, timeout), request.name, runs, judging)
    if junit:
        report.write_junit(Path(junit))
    if report.surprises:
        raise AssertionError(str(report))
    return str(report)
