"""The conformance suite: each operator's cases in both float types, with the float64 references' results."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opcli.errors import InputError
from opcli.ops.case import Attrs, Case, Tensors
from opcli.ops.declare import Kind, Operator
from opcli.storage import output
from opcli.storage.sink import Layout
from opcli.version import FORMAT, VERSION


def _as_type(tensors: Tensors, dtype: str) -> Tensors:
    return {name: value.astype(dtype) if value.dtype.kind == "f" else value for name, value in tensors.items()}


def reference(operator: Operator, tensors: Tensors, attrs: Attrs, grad: bool, compat: bool = False) -> Tensors:
    """The reference's results, worked out in float64 and rounded to the inputs' type, which it gets as `dtype`."""
    module = operator.module("reference")
    dtype = "f4" if all(value.dtype == np.float32 for value in tensors.values() if value.dtype.kind == "f") else "f8"
    settings = {attribute.name: attribute.default for attribute in operator.attributes} | attrs | {"dtype": dtype}
    with np.errstate(all="ignore"):
        results = (module.gradient if grad else module.forward)(_as_type(tensors, "f8"), settings, compat)
        return _as_type(results, dtype)


def cases_of(operator: Operator, compat: bool = False) -> list[Case]:
    rng = np.random.default_rng(zlib.crc32(operator.name.encode()))
    return [case for case in operator.module("cases").cases(rng) if compat or not case.compat_only]


@dataclass(frozen=True)
class Conformance:
    operator: Operator
    case: Case
    dtype: str
    """Or "" for an operator on integers."""
    compat: bool

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.case.name, self.dtype)))

    def inputs(self) -> Tensors:
        """With the output's gradient, if there is one."""
        tensors = _as_type(self.case.tensors, self.dtype or "f8")
        if name := self.operator.differentiated:
            shape = reference(self.operator, tensors, self.case.attrs, False, self.compat)[name].shape
            rng = np.random.default_rng(zlib.crc32(self.case.name.encode()))
            tensors[self.operator.incoming.name] = np.asarray(rng.normal(size=shape), self.dtype)
        return tensors

    def expected(self, grad: bool) -> Tensors:
        return reference(self.operator, self.inputs(), self.case.attrs, grad, self.compat)


def suite(operator: Operator, compat: bool = False) -> Iterator[Conformance]:
    has_floats = any(tensor.kind is Kind.FLOAT for tensor in operator.outputs)
    for case in cases_of(operator, compat):
        for dtype in ("float32", "float64") if has_floats else ("",):
            yield Conformance(operator, case, dtype, compat)


def _write(conformance: Conformance, path: Path) -> None:
    operator, tensors = conformance.operator, conformance.inputs()
    for group in ("forward", "grad") if operator.differentiated else ("forward",):
        tensors |= {f"expected/{group}/{name}": value for name, value in conformance.expected(group == "grad").items()}
    settings = {attribute.name: attribute.default for attribute in operator.attributes} | conformance.case.attrs
    attributes = {
        "opcli_format": FORMAT,
        "opcli_version": VERSION,
        "opcli_case": conformance.name,
        "opcli_tensors": ",".join(dict.fromkeys(name.partition("/")[0] for name in tensors)),
        "operator": operator.name,
        "compat": "paddle" if conformance.compat else "none",
        "source": "The inputs are seeded random numbers and chosen edge values. The expected values come from opcli's "
        "NumPy reference, run in float64 on these very inputs and then rounded to their type"
        + (", with Paddle's faults reproduced (--compat paddle)." if conformance.compat else "."),
        # h5py would write a truth value as an enum, which is awkward in C.
        **{
            name: int(value) if isinstance(value, bool) else value
            for name, value in settings.items()
            if value is not None
        },
    }
    layouts = {name: Layout(value.shape, value.dtype) for name, value in tensors.items()}
    with output.writing(path, layouts, attributes) as sink:
        for name, value in tensors.items():
            sink.write(name, 0, np.ascontiguousarray(value))


def export(operators: list[Operator], folder: Path, compat: bool, force: bool) -> dict[str, list[Path]]:
    """Write FOLDER/OPERATOR/CASE.h5, and return each operator's files."""
    planned = {folder / op.name / f"{each.name}.h5": each for op in operators for each in suite(op, compat)}
    for path in planned:
        if path.exists():
            output.check_target(path, (), force, case=True)
    for path, conformance in planned.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"the folder {path.parent} cannot be made: {error.strerror}") from error
        _write(conformance, path)
    return {op.name: [path for path, each in planned.items() if each.operator is op] for op in operators}
