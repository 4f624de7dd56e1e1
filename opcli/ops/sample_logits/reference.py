"""sample-logits in plain float64 NumPy, with the generator in Python's integers."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from opcli.host import Array
from opcli.ops.case import Attrs, Tensors
from opcli.ops.formulas import tol


def mt19937_64(seed: int) -> Iterator[int]:
    """The 64-bit Mersenne Twister, as the recurrence x[k + 312] = f(x[k], x[k + 1], x[k + 156])."""
    x = [seed]
    while len(x) < 312:
        x.append((6364136223846793005 * (x[-1] ^ x[-1] >> 62) + len(x)) & 2**64 - 1)
    while True:
        joined = x.pop(0) >> 31 << 31 | x[0] % 2**31
        y = x[155] ^ joined >> 1 ^ (0xB5026F5AA96619E9 if joined % 2 else 0)
        x.append(y)
        y ^= y >> 29 & 0x5555555555555555
        y ^= y << 17 & 0x71D67FFFEDA60000
        y ^= y << 37 & 0xFFF7EEE000000000
        yield y ^ y >> 43


@lru_cache(1)
def _draw(classes: int, log_range: float, wanted: int, seed: int, uniq: bool) -> tuple[list[int], int]:
    numbers = mt19937_64(seed % 2**32)
    found = list[int]()
    seen = set[int]()
    tries = 0
    while len(found) < wanted:
        drawn = (math.floor(math.exp(next(numbers) / 2**64 * log_range)) - 1) % classes
        tries += 1
        if not (uniq and drawn in seen):
            found.append(drawn)
            seen.add(drawn)
    return found, tries


def sample(labels: Array, classes: int, attrs: Attrs) -> tuple[Array, Array]:
    """Samples and Probabilities."""
    wanted = attrs["num_samples"]
    log_range = float(np.float32(np.log(classes + 1)))
    found, tries = _draw(classes, log_range, wanted, attrs["seed"], attrs["uniq"])
    samples = np.hstack([labels, np.tile(np.array(found, np.int64), (len(labels), 1))])
    p = np.log1p(1 / (samples + 1)) / log_range
    return samples, wanted * p if tries == wanted else -np.expm1(tries * np.log1p(-p))


def correct(gathered: Array, samples: Array, q: Array, labels: Array, attrs: Attrs) -> Array:
    """SampledLogits, from the logits at `samples`."""
    hit = (samples[:, :, None] == labels[:, None, :]).any(2) & attrs["remove_accidental_hits"]
    hit[:, : labels.shape[1]] = False
    return np.where(hit & (q == 0), -1e20, tol(gathered - hit * 1e20 - tol(np.log(q))))


def _samples(t: Tensors, attrs: Attrs) -> tuple[Array, Array]:
    if "CustomizedSamples" in t and attrs["use_customized_samples"] is not False:
        return t["CustomizedSamples"], t["CustomizedProbabilities"]
    return sample(t["Labels"], t["Logits"].shape[1], attrs)


def forward(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    logits = t["Logits"]
    labels = t["Labels"]
    samples, q = _samples(t, attrs)
    return {
        "Samples": samples,
        "Probabilities": q,
        "SampledLogits": correct(np.take_along_axis(logits, samples, 1), samples, q, labels, attrs),
        "SampledLabels": np.tile(np.arange(labels.shape[1]), (len(labels), 1)),
        "LogitsDim": np.array(logits.shape),
        "LabelsDim": np.array(labels.shape),
    }


def gradient(t: Tensors, attrs: Attrs, compat: bool) -> Tensors:
    samples = t["Samples"] if "Samples" in t else _samples(t, attrs)[0]
    dx = np.zeros(t["Logits"].shape if "Logits" in t else t["LogitsDim"])
    np.add.at(dx, (np.arange(len(dx))[:, None], samples), t["SampledLogits@GRAD"])
    return {"Logits@GRAD": dx}
