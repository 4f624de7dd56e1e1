"""The cases that follow from an operator's declaration and its `SPACE`.

A variant is a choice of an attribute, such as a pooltype, or another form of the inputs. Each gets sizes, values of the
other attributes, extreme values and padding.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np

from opcli.checks import sizes
from opcli.checks.extensions import masked
from opcli.checks.problem import Problem
from opcli.engine.run import blocks
from opcli.errors import InputError
from opcli.host import FLOAT_TYPES, PLAIN_TYPES
from opcli.ops import indices
from opcli.ops.attributes import Attribute
from opcli.ops.case import Attrs, Case, Rng, Sizes, Space
from opcli.ops.declare import Operator
from opcli.ops.tensors import MASK, Kind, Role

SMALL = 3000  # the product of the sizes in a case that comes in float64 too
LONG = 8400
RUNS = slice(0, 4200), slice(2000, 4200), slice(4300, LONG)
"""The start, the middle and the end of a long row."""
PLACES = 0, 4099, LONG - 1
UNMASKED = 4250
EXTREMES = {"masked": (-np.inf, RUNS), "huge-mask": (-1e20, RUNS), "peak": (60.0, PLACES), "nan": (np.nan, PLACES)}
PADDED = 704  # rows of a sequence
PADDING = slice(0, 600), slice(30, 650), slice(70, PADDED)


def seeded(name: str) -> Rng:
    return np.random.default_rng(zlib.crc32(name.encode()))


class Variant(NamedTuple):
    operator: Operator
    form: str
    attrs: Attrs

    @property
    def space(self) -> Space:
        return self.operator.module("cases").SPACE

    def case(self, shape: Sizes, name: str = "", rng: Rng | None = None) -> Case:
        """Without a name, it is named after its sizes."""
        own = name or "-".join(f"{axis}{size}" for axis, size in shape.items())
        name = "-".join(filter(None, (self.form, *(value.lower() for value in self.attrs.values()), own)))
        built = self.space.build(rng or seeded(f"{self.operator.name} {name}"), shape, self.form)
        types = PLAIN_TYPES if math.prod(shape.values()) <= SMALL else PLAIN_TYPES[:1]
        return replace(built, name=name, attrs=built.attrs | self.attrs, types=types)


def _variants(operator: Operator) -> list[Variant]:
    choices = [{each.name: value} for each in operator.attributes for value in dict.fromkeys(each.choices.values())]
    usual = [Variant(operator, "", attrs) for attrs in choices or [{}]]
    return usual + [Variant(operator, form, {}) for form in usual[0].space.forms]


def _by_size(variants: list[Variant]) -> Iterator[Case]:
    """The other forms get fewer, as a port may well lack them."""
    axes = variants[0].space.axes
    sharing = [variant for variant in variants if not variant.form]
    for number, variant in enumerate(variants):
        in_each_type = [sizes.usual(axes), sizes.aligned(axes)]
        yield from (replace(variant.case(shape), types=FLOAT_TYPES) for shape in in_each_type)
        fine = () if variant.form else sizes.FINE[number :: len(sharing)]
        shapes = list(sizes.ones(axes))
        shapes += (shape for shape in sizes.packed(axes, (*sizes.MAIN, *fine)) if shape not in shapes)
        for shape in (shape for shape in shapes if shape not in in_each_type):
            yield replace(variant.case(shape), is_large=number > 0 and math.prod(shape.values()) > 2 * SMALL)
        large = chain(sizes.long_and_wide(axes), sizes.beyond_16_bits(axes))
        for shape in islice(large, 1 if variant.form else None):
            yield replace(variant.case(shape), is_large=True)


def _values(operator: Operator, attribute: Attribute, given: Attrs) -> list[Any]:
    """0, the default, and values off it. An attribute that says nothing unless it is set has none."""
    is_exempt = any(tensor.bounds.exempt == attribute.name for tensor in operator.inputs)
    is_unset = attribute.default is None and attribute.name not in given and not is_exempt
    if not attribute.from_files or is_unset:
        return []
    positive = min(4.5, 0.3 * (attribute.most or math.inf))
    by_type: dict[type, list[Any]] = {bool: [False, True], int: [0, 2, -3], float: [0.0, positive, -2.5]}
    values = by_type.get(attribute.type, [])
    if is_exempt and attribute.default is not None:
        return [*values, attribute.default]
    return [value for value in values if value != attribute.default]


def _setting(operator: Operator, case: Case, attribute: Attribute, value: Any) -> Case:
    """An index that has a meaning of its own, such as ignore_index, is put into the data too."""
    tensors = dict(case.tensors)
    for tensor in operator.inputs:
        if tensor.bounds.exempt == attribute.name and tensor.name in tensors and tensors[tensor.name].dtype.kind == "i":
            tensors[tensor.name] = tensors[tensor.name].copy()
            tensors[tensor.name].flat[1::3] = value
    return replace(case, tensors=tensors, attrs=case.attrs | {attribute.name: value})


def _is_taken(operator: Operator, case: Case, compat: bool) -> bool:
    try:
        bound = Problem(operator, case.tensors, case.attrs, compat).bound(False)
        indices.check_ranges(bound.job, lambda: blocks.of_indices(bound))
    except InputError:
        return False
    return True


def _settings(variant: Variant) -> list[tuple[Attribute, Any]]:
    operator = variant.operator
    given = variant.case(sizes.usual(variant.space.axes)).attrs
    return [(attribute, value) for attribute in operator.attributes for value in _values(operator, attribute, given)]


def _by_attribute(variants: list[Variant], plain: set[str], compat: bool) -> Iterator[Case]:
    """Each value in a small case and in a larger one, in the variants by turns. What is refused is left out."""
    operator = variants[0].operator
    axes = variants[0].space.axes
    usual = [variant for variant in variants if not variant.form]
    turns = count()
    for attribute, value in _settings(variants[0]):
        name = f"{attribute.name}={value}".lower()
        small = replace(usual[0].case(sizes.usual(axes), name), types=FLOAT_TYPES)
        larger = usual[next(turns) % len(usual)].case(sizes.middling(axes), f"{name}-larger")
        for built in small, larger:
            case = _setting(operator, built, attribute, value)
            if _is_taken(operator, case, compat):
                yield replace(case, extension=attribute.name not in plain)


def _with_extremes(variant: Variant) -> Iterator[Case]:
    """At the start, the middle and the end of a long row of scores, or of a long sequence."""
    operator = variant.operator
    is_pooled = operator.pools and operator.inputs[0].kind is Kind.FLOAT
    searched = [each for each in operator.inputs if each.numerics.is_log or (is_pooled and each.kind is Kind.FLOAT)]
    if not searched:
        return
    shape = {**dict.fromkeys(variant.space.axes, 3), **({"B": 1, "T": LONG} if is_pooled else {"K": LONG})}
    is_by_row = searched[0].role is Role.ROW  # else the rows share their scores, and each place needs a case
    groups = {"": (0, 1, 2)} if is_by_row else {"-start": (0,), "-middle": (1,), "-end": (2,)}
    for kind, (value, places) in EXTREMES.items():
        for suffix, chosen in groups.items() if is_by_row or kind in ("masked", "peak") else ():
            case = variant.case(shape, f"long-{kind}{suffix}")
            for values in (case.tensors[each.name] for each in searched[: 1 if kind == "nan" else None]):
                for line, place in zip(values if values.shape[1] == LONG else values.T, chosen, strict=True):
                    line[places[place]] = value
            if operator.label in case.tensors:
                case.tensors[operator.label][...] = UNMASKED
            yield replace(case, is_large=is_pooled and kind != "masked")


def _with_padding(variant: Variant) -> Iterator[Case]:
    operator = variant.operator
    if MASK in operator.inputs:
        mask = np.ones((len(PADDING), PADDED), np.int64)
        for row, run in zip(mask, PADDING, strict=True):
            row[run] = 0
        rows = {"B": len(mask), "T": PADDED} if operator.pools else {"N": mask.size}
        case = variant.case({**sizes.usual(variant.space.axes), **rows}, "long-padding")
        yield replace(masked(operator, case, mask, {} if operator.pools else {"shift": True}), extension=True)


def _plain_attributes(own: list[Case]) -> set[str]:
    """An attribute belongs to the plain form if one of the operator's `own` plain cases sets it."""
    return {name for case in own if not case.extension for name in case.attrs}


def derived_cases(operator: Operator, own: list[Case], compat: bool) -> Iterator[Case]:
    variants = _variants(operator)
    yield from _by_size(variants)
    yield from _by_attribute(variants, _plain_attributes(own), compat)
    for variant in variants:
        yield from () if variant.form else _with_extremes(variant)
        yield from _with_padding(variant)


def random_cases(operator: Operator, own: list[Case], seed: int) -> Iterator[Case]:
    """Of any variant and size. Half of them have an attribute off its default."""
    variants = _variants(operator)
    plain = _plain_attributes(own)
    settings = _settings(variants[0])
    for number in count():
        rng = seeded(f"{operator.name} {seed} {number}")
        variant = variants[rng.integers(len(variants))]
        case = variant.case(sizes.at_random(variant.space.axes, rng), rng=rng)
        if settings and rng.random() < 0.5:
            attribute, value = settings[rng.integers(len(settings))]
            case = _setting(operator, case, attribute, value)
            case = replace(case, extension=case.extension or attribute.name not in plain)
        if _is_taken(operator, case, False):
            yield replace(case, name=f"random-{number}")
