"""Conformance cases of linear-kl-divergence."""

from collections.abc import Iterator

import numpy as np

from opcli.ops.case import ANY_SIZE, BEYOND_16_BITS, Case, Refusal, Rng, Sizes, Space, Tensors, changed, without


def _batch(rng: Rng, rows: int, widths: tuple[int, int], classes: int, scale: float = 2) -> Tensors:
    tensors = {}
    for side, width in zip(("", "Target"), widths, strict=True):
        tensors[f"{side}X"] = rng.normal(size=(rows, width)) * scale
        tensors[f"{side}W"] = rng.normal(size=(classes, width)) / width**0.5
        tensors[f"{side}Bias"] = rng.normal(size=(classes, 1))
    return tensors


def cases(rng: Rng) -> Iterator[Case]:
    yield Case("plain", _batch(rng, 12, (5, 3), 13))
    yield Case("no-bias", without(_batch(rng, 4, (3, 3), 70), "Bias", "TargetBias"))
    yield Case("wide", _batch(rng, 3, (300, 17), 5))
    yield Case("many-rows", _batch(rng, 1100, (3, 2), 6))
    yield Case("many-classes", without(_batch(rng, 2, (1, 1), BEYOND_16_BITS), "Bias", "TargetBias"))
    yield Case("large-logits", _batch(rng, 4, (6, 6), 20, scale=300))
    masked = changed(_batch(rng, 3, (2, 2), 4200), "TargetBias", slice(2100), -np.inf)
    yield Case(
        "masked-start-and-late-maximum", changed(changed(masked, "Bias", slice(2050), -np.inf), "Bias", 4198, 110)
    )
    heads = {"logit_scale": 0.5, "softcap": 3.0, "target_logit_scale": 2.0, "target_softcap": 5.0}
    yield Case("scaled-and-capped", _batch(rng, 5, (4, 3), 21), heads, extension=True)
    yield Case("no-rows", _batch(rng, 0, (3, 2), 4), smooth=False)


def _sized(rng: Rng, sizes: Sizes, form: str) -> Case:
    tensors = _batch(rng, sizes["N"], (sizes["D"], sizes["E"]), sizes["K"])
    return Case(form, without(tensors, "Bias", "TargetBias") if form else tensors)


SPACE = Space(_sized, dict.fromkeys("NDKE", ANY_SIZE), ("no-bias",))


def refusals(rng: Rng) -> Iterator[Refusal]:
    good = _batch(rng, 5, (3, 2), 9)
    yield Refusal("8 (the rows of TargetW) against 9", good | {"TargetW": good["TargetW"][:8]}, {})
    yield Refusal("4 (the rows of TargetX) against 5", good | {"TargetX": good["TargetX"][:4]}, {})
    yield Refusal("needs TargetW", without(good, "TargetW"), {})
