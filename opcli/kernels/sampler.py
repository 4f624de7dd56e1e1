"""The log-uniform sampler. One short list serves every row, so it is drawn on the host for every device."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opcli.host import Array, DType, memory
from opcli.kernels import LANES, Sample
from opcli.kernels.launch import HOST, Launcher
from opcli.kernels.primitives import Matrix, Vector, cast, expm1_nonpositive, load, log, log1p, log1p_unit, store, where
from opcli.kernels.targets import Targets

WORDS = 312  # the state of mt19937_64
TWISTS_PER_CALL = 4096  # so that Ctrl-C is noticed while the last of many classes is sought
U = np.uint64
SPREAD = U(6364136223846793005)
LOWER = U(0x7FFFFFFF)
MATRIX = U(0xB5026F5AA96619E9)
TEMPER_D, TEMPER_B, TEMPER_C = U(0x5555555555555555), U(0x71D67FFFEDA60000), U(0xFFF7EEE000000000)


class Law(NamedTuple):
    """What a class's expected count follows from."""

    samples: int
    tries: int
    log_range: float


class Drawn(NamedTuple):
    """The list as the columns of a row of samples: −1 for each label, the S classes, and −1 for any padding."""

    classes: Matrix
    q: Matrix
    log_q: Matrix


class Generator(NamedTuple):
    seed: int
    state: Matrix
    """The words of mt19937_64, then the classes found and the tries so far."""
    seen: Matrix
    """A bit for each class. It is empty if a class may be drawn twice."""


def twist(start: int, stop: int, generator: Generator, count: int, log_range: float, out: Matrix) -> None:
    """Twist the generator up to `stop - start` times."""
    seed, state, seen = generator
    found = state[WORDS]
    tries = state[WORDS + 1]
    if tries == 0:
        state[0] = seed
        for i in range(1, WORDS):
            state[i] = SPREAD * (U(state[i - 1]) ^ (U(state[i - 1]) >> U(62))) + U(i)
    for step in range(start * WORDS, stop * WORDS):
        if found == len(out):
            break
        i = step % WORDS
        y = (U(state[i]) & ~LOWER) | (U(state[(i + 1) % WORDS]) & LOWER)
        y = U(state[(i + WORDS // 2) % WORDS]) ^ (y >> U(1)) ^ ((y & U(1)) * MATRIX)
        state[i] = y
        y ^= (y >> U(29)) & TEMPER_D
        y ^= (y << U(17)) & TEMPER_B
        y ^= (y << U(37)) & TEMPER_C
        y ^= y >> U(43)
        drawn = (int(math.exp(y * 2.0**-64 * log_range)) - 1) % count
        tries += 1
        if len(seen):
            if (seen[drawn >> 3] >> (drawn & 7)) & 1:
                continue
            seen[drawn >> 3] |= 1 << (drawn & 7)
        out[found] = drawn
        found += 1
    state[WORDS] = found
    state[WORDS + 1] = tries


@lru_cache(2)  # a gradient follows its forward pass
def draw(sample: Sample) -> tuple[Array, Law]:
    """The list, as Paddle draws it."""
    count, samples, seed, uniq = sample
    memory.require(8 * samples + (count // 8 if uniq else 0), f"a list of {samples:,} samples")
    state = np.zeros(WORDS + 2, np.int64)
    log_range = float(np.float32(math.log(count + 1)))
    seen = np.zeros(count // 8 + 1 if uniq else 0, np.uint8)
    classes = np.empty(samples, np.int64)
    while state[WORDS] < samples:
        HOST.run(twist, TWISTS_PER_CALL, 0, Generator(seed % 2**32, state, seen), count, log_range, classes)
    classes.flags.writeable = False
    return classes, Law(samples, int(state[WORDS + 1]), log_range)


def expected_count(classes: Vector, law: Law) -> Vector:
    """Q, in float64. A negative class, which stands for none, counts as class 0."""
    numbers = cast(classes, np.float64)
    p = log1p_unit(1 / (where(numbers < 0, 0, numbers) + 1)) / law.log_range
    return p * law.samples if law.tries == law.samples else -expm1_nonpositive(log1p(-p) * law.tries)


def count_expected(i: int, classes: Matrix, law: Law, q: Matrix, log_q: Matrix) -> None:
    """Over the vectors of one row."""
    expected = expected_count(load(classes, 0, i * LANES), law)
    store(q, 0, i * LANES, expected)
    store(log_q, 0, i * LANES, log(expected))


def expected_counts(launcher: Launcher, law: Law, classes: Any, dtype: Any) -> tuple[Any, Any]:
    """Q and log Q for each of `classes`, worked out in float64 and shaped like them."""
    q = launcher.empty((1, classes.size), dtype)
    log_q = launcher.empty((1, classes.size), dtype)
    launcher.run(count_expected, launcher.vectors(classes.size), 100 * LANES, classes.reshape(1, -1), law, q, log_q)
    return q.reshape(classes.shape), log_q.reshape(classes.shape)


@lru_cache(2)
def as_columns(sample: Sample, true: int, columns: int, dtype: DType) -> Drawn:
    """The arrays are shared, and must not be changed."""
    listed, law = draw(sample)
    classes = np.full((1, columns), -1)
    classes[0, true : true + len(listed)] = listed
    return Drawn(classes, *expected_counts(HOST, law, classes, dtype))


def is_label(classes: Vector, targets: Targets, i: int) -> Vector:
    """The mask of the classes that are among row i's labels."""
    found = classes != classes
    for t in range(targets.labels.shape[1]):
        if targets.labels[i, t] != targets.ignored:
            found |= classes == targets.labels[i, t]
    return found
