"""Conformance cases of kl-divergence."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Case, Refusal, Rng, Sizes, Space, Tensors, changed


def _batch(rng: Rng, rows: int, classes: int, apart: float = 1, scale: float = 2) -> Tensors:
    target = rng.normal(size=(rows, classes)) * scale
    return {"Logits": target + rng.normal(size=target.shape) * apart, "TargetLogits": target}


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, 13))
    yield Case("wide", _batch(rng, 2, 131))
    yield Case("nearly-equal", _batch(rng, 3, 4200, apart=0.01))
    yield Case("equal", _batch(rng, 3, 9, apart=0), smooth=False)
    late = changed(_batch(rng, 3, 4200), "Logits", ([0, 1], [4199, 2050]), 110)
    yield Case("late-maxima", changed(late, "TargetLogits", ([1, 2], [4100, 2049]), 110))
    yield Case("many-rows", _batch(rng, 1100, 5))
    yield Case("many-classes", _batch(rng, 1, BEYOND_16_BITS + 1))
    yield Case("one-class", _batch(rng, 2, 1), smooth=False)
    yield Case("far-apart", _batch(rng, 4, 20, apart=300))
    masked = _batch(rng, 5, 2100)
    masked["TargetLogits"][[0, 1], :2090] = -np.inf
    masked["Logits"][[1, 2], :2090] = -np.inf
    masked["TargetLogits"][3, :2050] = masked["Logits"][3, :2050] = -1e20
    masked["Logits"][4, 7] = np.nan
    yield Case("masked", masked)
    yield Case("masked-and-narrow", {name: np.delete(value, slice(8, 2088), 1) for name, value in masked.items()})
    yield Case("no-rows", _batch(rng, 0, 4), smooth=False)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    return Case(form, _batch(rng, sizes["N"], sizes["K"], rng.choice([0.05, 1, 5]), rng.choice([1, 2, 6])))


SPACE = Space(_sized, dict.fromkeys("NK", ANY_SIZE))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, 4)
    yield Refusal("sizes disagree", good | {"TargetLogits": good["TargetLogits"][:, :3]}, {})
    yield Refusal("needs TargetLogits", {"Logits": good["Logits"]}, {})
    yield Refusal("no classes", _batch(rng, 5, 0), {})
    yield Refusal("temperature would change", good | {"temperature": np.array(2.0)}, {})
