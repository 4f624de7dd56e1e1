"""Conformance cases of sequence-pool."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import Case, Rng, Tensors, offsets


def cases(rng: Rng) -> Iterator[Case]:
    def batch(lengths: list[int], *row: int) -> Tensors:
        return {"X": rng.normal(size=(sum(lengths), *row)), "X@LOD0": offsets(lengths)}

    for pooltype in ("SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"):
        name, attrs = pooltype.lower(), {"pooltype": pooltype}
        yield Case(f"{name}-empty-sequences", batch([0, 3, 0, 0, 1, 9, 0], 11), {**attrs, "pad_value": 2.5})
        nested = batch([2, 1, 4, 0, 3], 2, 3)
        nested |= {"X@LOD1": nested["X@LOD0"], "X@LOD0": offsets([2, 0, 3])}
        yield Case(f"{name}-two-levels", nested, attrs)
        yield Case(f"{name}-one-axis", batch([1, 90, 2, 67]), attrs)
        yield Case(f"{name}-narrow", batch([2, 40, 21, 1], 3), attrs)
        yield Case(f"{name}-wide", batch([1, 4, 2], 67), attrs)
        yield Case(f"{name}-no-rows", batch([0, 0], 3), {**attrs, "pad_value": -1.0}, smooth=False)
    yield Case("sum-no-sequences", batch([], 3), {"pooltype": "SUM"}, smooth=False)
    ties = batch([6, 1, 12], 17)
    yield Case("max-ties", {**ties, "X": ties["X"].round()}, {"pooltype": "MAX"})
    yield Case("max-is-test", batch([3, 2], 4), {"pooltype": "MAX", "is_test": True})
    odd = batch([3, 3, 12], 5)
    odd["X"][[0, 1, 2, 5, 11, 14], [0, 1, 1, 2, 0, 0]] = np.nan
    odd["X"][3:6, 3], odd["X"][7, 4] = -np.inf, np.inf
    yield Case("max-nan-and-infinity", odd, {"pooltype": "MAX"})
    yield Case("sum-nan-and-infinity", odd, {"pooltype": "SUM"})
