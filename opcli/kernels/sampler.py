"""The log-uniform sampler. One short list serves every row, so it is drawn on the host for every device."""

import math
from dataclasses import dataclass

import numpy as np

from opcli.host import Array, memory
from opcli.kernels.functions import expm1_nonpositive, log, log1p, log1p_unit
from opcli.kernels.jit import helper, kernel
from opcli.kernels.launch import Threads
from opcli.kernels.simd import LANES, cast, load, store

WORDS = 312  # the state of mt19937_64
TWISTS_PER_CALL = 4096  # so that Ctrl-C is noticed while the last of many classes is sought
U = np.uint64
LOWER, MATRIX = U(0x7FFFFFFF), U(0xB5026F5AA96619E9)
TEMPER_D, TEMPER_B, TEMPER_C = U(0x5555555555555555), U(0x71D67FFFEDA60000), U(0xFFF7EEE000000000)


@dataclass(frozen=True)
class Draw:
    classes: Array  # [S]
    tries: int
    log_range: float


@kernel
def _draw(
    start: int, stop: int, state: Array, log_range: float, count: int, seen: Array, classes: Array, progress: Array
) -> None:
    """Twist the generator up to `stop - start` times. `progress` is (found, tries); `seen` is a bit set."""
    found, tries = progress[0], progress[1]
    for step in range(start * WORDS, stop * WORDS):
        if found == len(classes):
            break
        i = step % WORDS
        y = (state[i] & ~LOWER) | (state[(i + 1) % WORDS] & LOWER)
        y = state[(i + WORDS // 2) % WORDS] ^ (y >> U(1)) ^ ((y & U(1)) * MATRIX)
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
        classes[found] = drawn
        found += 1
    progress[0], progress[1] = found, tries


def draw(cpu: Threads, count: int, samples: int, seed: int, uniq: bool) -> Draw:
    """`samples` of `count` classes, as Paddle draws them."""
    memory.require(8 * samples + uniq * count // 8, f"a list of {samples:,} samples")
    words = [seed % 2**32]
    for i in range(1, WORDS):
        words.append((6364136223846793005 * (words[-1] ^ words[-1] >> 62) + i) % 2**64)
    state, log_range = np.array(words, U), float(np.float32(math.log(count + 1)))
    seen = np.zeros(count // 8 + 1 if uniq else 0, np.uint8)
    classes, progress = np.empty(samples, np.int64), np.zeros(2, np.int64)
    while progress[0] < samples:
        cpu.run_between(_draw, [0, TWISTS_PER_CALL], state, log_range, count, seen, classes, progress)
    classes.flags.writeable = False
    return Draw(classes, int(progress[1]), log_range)


@kernel
def _expected_counts(
    start: int, stop: int, classes: Array, samples: int, tries: int, log_range: float, q: Array, log_q: Array
) -> None:
    for at in range(start * LANES, stop * LANES, LANES):
        p = log1p_unit(1 / (cast(load(classes, 0, at), np.float64) + 1)) / log_range
        expected = p * samples if tries == samples else -expm1_nonpositive(log1p(-p) * tries)
        store(q, 0, at, expected)
        store(log_q, 0, at, log(expected))


def expected_counts(cpu: Threads, drawn: Draw, classes: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Q and log Q for each of `classes`, worked out in float64 and shaped like them."""
    q, log_q = np.empty((2, 1, classes.size), dtype)
    args = classes.reshape(1, -1), len(drawn.classes), drawn.tries, drawn.log_range, q, log_q
    cpu.run(_expected_counts, -(-classes.size // LANES), 100 * LANES, *args)
    return q.reshape(classes.shape), log_q.reshape(classes.shape)


@helper
def is_label(classes: Array, labels: Array, i: int) -> Array:
    """For a vector of classes, the mask of those among row i's labels."""
    found = classes < 0
    for t in range(labels.shape[1]):
        found |= classes == labels[i, t]
    return found
