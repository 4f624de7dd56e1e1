"""Softmax cross-entropy on the rows of a matrix.

A row is summed up as its largest entry and `rest`, the sum of exp(v − largest) over all the other entries. The
loss is then log1p(rest) plus a difference, which keeps its digits however confident the row is.
"""

import math

from opcli.host import Array
from opcli.kernels.functions import exp_nonpositive
from opcli.kernels.jit import helper, kernel
from opcli.kernels.simd import (
    LANES,
    cast,
    largest,
    load_or,
    load_whole,
    prefetch_vector,
    store,
    stream,
    total,
    until_aligned,
    where,
)

PART = 2048  # entries; they stay in the first-level cache between the pass for the maximum and the one for the sum


@helper
def summary(x: Array, i: int) -> tuple[float, float]:
    width, top, others, ties = x.shape[1], -math.inf, 0.0, 0.0
    for begin in range(0, width, PART):
        end, highest = min(begin + PART, width), cast(top, x)
        for c in range(begin, end, LANES):
            value = load_or(x, i, c, -math.inf)
            highest = where(value > highest, value, highest)
        peak = largest(highest)
        if peak > top:
            others, ties, top = (others + ties) * math.exp(top - peak) if begin else 0.0, 0.0, peak
        sums = counts = cast(0, x)
        for c in range(begin, end, LANES):
            prefetch_vector(x, i, c + PART)
            value = load_or(x, i, c, -math.inf)
            sums += where(value == peak, 0, exp_nonpositive(value - peak))
            counts += where(value == peak, cast(1, x), 0)
        others, ties = others + total(sums), ties + total(counts)
    return top, others + (ties - 1)


@helper
def has_bad_label(x: Array, labels: Array, i: int) -> bool:
    bad = False
    for t in range(labels.shape[1]):
        bad |= labels[i, t] < 0 or labels[i, t] >= x.shape[1]
    return bad


@kernel
def softmax_loss(start: int, stop: int, x: Array, labels: Array, loss: Array) -> int:
    for i in range(start, stop):
        if has_bad_label(x, labels, i):
            return i
        top, rest = summary(x, i)
        below = 0.0
        for t in range(labels.shape[1]):
            below += top - x[i, labels[i, t]]
        loss[i, 0] = below / labels.shape[1] + math.log1p(rest)
    return -1


@kernel
def softmax_gradient(start: int, stop: int, x: Array, labels: Array, dy: Array, at_labels: Array, dx: Array) -> int:
    """`dx` may be `x`. A row is read again at once, so from the cache."""
    width, true = x.shape[1], labels.shape[1]
    for i in range(start, stop):
        if has_bad_label(x, labels, i):
            return i
        top, rest = summary(x, i)
        scale = dy[i, 0] / (1 + rest)
        for t in range(true):
            times = 0
            for other in range(true):
                times += labels[i, other] == labels[i, t]
            # softmax − share, in an order that does not cancel where the softmax is nearly 1
            share = times / true
            at_labels[t] = (math.exp(x[i, labels[i, t]] - top) - share - share * rest) * scale
        c, peak, factor = 0, cast(top, x), cast(scale, x)
        if width >= PART and dx.ctypes.data != x.ctypes.data:
            c = until_aligned(dx, i, 0)
            for k in range(c):
                dx[i, k] = math.exp(x[i, k] - top) * scale
            while c + LANES <= width:
                stream(dx, i, c, exp_nonpositive(load_whole(x, i, c) - peak) * factor)
                c += LANES
        while c < width:
            store(dx, i, c, exp_nonpositive(load_or(x, i, c, top) - peak) * factor)
            c += LANES
        for t in range(true):
            dx[i, labels[i, t]] = at_labels[t]
    return -1
