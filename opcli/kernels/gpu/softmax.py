"""Softmax cross-entropy on the rows of a matrix.

A set of entries is summed up as (its largest, the sum of exp(v − largest) over all the others). Teams do that for
parts of a row in one read, and a second kernel merges the parts.
"""

import math
from typing import Any

from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import SIMULATED, device, first_cell, kernel, next_cell, refuse, shuffle, team_for
from opcli.kernels.gpu.launch import Streams

PART = 24 if SIMULATED else 4096  # entries


@device
def merge(top: Any, rest: Any, other_top: Any, other_rest: Any, real: Any) -> tuple[Any, Any]:
    """One entry v is (v, 0), and none is (−inf, −1)."""
    if other_top > top:
        top, rest, other_top, other_rest = other_top, other_rest, top, rest
    return top, rest + (other_rest + real(1)) * (real(1) if top == other_top else real(math.exp(other_top - top)))


@kernel
def summarise_parts(x: Array, team: int, tops: Array, rests: Array) -> None:
    real, lane, parts = x.dtype.type, cuda.threadIdx.x & (team - 1), tops.shape[1]
    for task in range(cuda.grid(1) // team, len(x) * parts, cuda.gridsize(1) // team):
        i, part = task // parts, task % parts
        top, rest, c, end = real(-math.inf), real(-1), part * PART + lane, min((part + 1) * PART, x.shape[1])
        while c + 3 * team < end:
            v0, v1, v2, v3 = x[i, c], x[i, c + team], x[i, c + 2 * team], x[i, c + 3 * team]
            top, rest = merge(top, rest, v0, real(0), real)
            top, rest = merge(top, rest, v1, real(0), real)
            top, rest = merge(top, rest, v2, real(0), real)
            top, rest = merge(top, rest, v3, real(0), real)
            c += 4 * team
        while c < end:
            top, rest = merge(top, rest, x[i, c], real(0), real)
            c += team
        distance = team >> 1
        while distance:
            top, rest = merge(
                top, rest, shuffle(top, lane ^ distance, team), shuffle(rest, lane ^ distance, team), real
            )
            distance >>= 1
        if lane == 0:
            tops[i, part], rests[i, part] = top, rest


@kernel
def finish_rows(x: Array, labels: Array, tops: Array, rests: Array, dy: Array, out: Array, fault: Array) -> None:
    """Leaves each row's summary in column 0. `out` gets the loss; or, given `dy`, the gradient at each label."""
    real, true = x.dtype.type, labels.shape[1]
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        top, rest, below = tops[i, 0], rests[i, 0], real(0)
        for part in range(1, tops.shape[1]):
            top, rest = merge(top, rest, tops[i, part], rests[i, part], real)
        tops[i, 0], rests[i, 0] = top, rest
        for t in range(true):
            if labels[i, t] < 0 or labels[i, t] >= x.shape[1]:
                refuse(fault, i)
            elif len(dy) == 0:
                below += top - x[i, labels[i, t]]
            else:
                times = 0
                for other in range(true):
                    times += 1 if labels[i, other] == labels[i, t] else 0
                share = real(times) / real(true)
                out[i, t] = (
                    (real(math.exp(x[i, labels[i, t]] - top)) - share - share * rest) * dy[i, 0] / (real(1) + rest)
                )
        if len(dy) == 0:
            out[i, 0] = below / real(true) + real(math.log1p(rest))


@kernel
def scaled_softmax(x: Array, tops: Array, rests: Array, dy: Array, dx: Array) -> None:
    real, cell = x.dtype.type, first_cell(x.shape[1])
    while cell[0] < len(x):
        i, c = cell[0], cell[1]
        dx[i, c] = real(math.exp(x[i, c] - tops[i, 0])) * (dy[i, 0] / (real(1) + rests[i, 0]))
        cell = next_cell(cell, x.shape[1])


@kernel
def place_at_labels(labels: Array, values: Array, dx: Array) -> None:
    for i in range(cuda.grid(1), len(dx), cuda.gridsize(1)):
        for t in range(labels.shape[1]):
            if 0 <= labels[i, t] < dx.shape[1]:
                dx[i, labels[i, t]] = values[i, t]


def _summarise(gpu: Streams, x: Any, labels: Any, dy: Any, out: Any) -> tuple[Any, Any]:
    shape, team = (len(x), -(-x.shape[1] // PART)), team_for(x.shape[1] // 4)
    tops, rests = gpu.scratch("tops", shape, x.dtype), gpu.scratch("rests", shape, x.dtype)
    gpu.run(summarise_parts, tops.size * team, x, team, tops, rests)
    gpu.run(finish_rows, len(x), x, labels, tops, rests, dy, out, gpu.fault)
    return tops, rests


def softmax_loss(gpu: Streams, x: Any, labels: Any, loss: Any) -> None:
    _summarise(gpu, x, labels, gpu.nothing(x.dtype), loss)


def softmax_gradient(gpu: Streams, x: Any, labels: Any, dy: Any, dx: Any) -> None:
    """`dx` may be `x`."""
    at_labels = gpu.scratch("at labels", tuple(labels.shape), x.dtype)
    gpu.run(scaled_softmax, x.size, x, *_summarise(gpu, x, labels, dy, at_labels), dy, dx)
    gpu.run(place_at_labels, len(x), labels, at_labels, dx)
