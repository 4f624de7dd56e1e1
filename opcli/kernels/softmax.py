"""Softmax cross-entropy on the rows of a matrix, for both devices.

A set of entries is summed up as its largest, `top`, and `rest`, the sum of exp(v − top) over all the others. The
loss is then log1p(rest) plus a difference, which keeps its digits however confident the row is.
"""

import math
from typing import Any, NamedTuple

from opcli.kernels import LANES, ON_GPU
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    any_of,
    cast,
    exchange,
    exp_nonpositive,
    fma,
    for_sums,
    largest,
    load,
    load_whole,
    positions,
    prefetch_vector,
    rank,
    store,
    store_whole,
    team,
    team_barrier,
    total,
    type_of,
    until_aligned,
    where,
)
from opcli.kernels.scalars import team_max, team_sum
from opcli.kernels.signature import Kernel
from opcli.kernels.targets import BAD, Targets, counted_labels

PART = 2048  # entries; they stay in the first-level cache between the pass for the maximum and the one for the sum
GPU_PART = 1 << 22  # entries; float32 can count them
ROW_COST = 512  # a row's logarithm and reductions, as bytes


def merge(top: Any, rest: Any, other_top: Any, other_rest: Any, one: Any) -> tuple[Any, Any]:
    """The summary of two sets together. One entry v is (v, 0), and no entry is (−inf, −1)."""
    if other_top > top:
        top, rest, other_top, other_rest = other_top, other_rest, top, rest
    return top, rest + (other_rest + one) * (one if top == other_top else math.exp(other_top - top))


def _higher(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


def _largest_between(x: Matrix, i: int, begin: int, end: int) -> Any:
    """NaN is passed over. Four maxima run side by side, as each step must wait for the one before it."""
    a = b = c = d = cast(-math.inf, x)
    at = begin
    while at + 4 * LANES <= end:
        a, b = _higher(load_whole(x, i, at), a), _higher(load_whole(x, i, at + LANES), b)
        c, d = _higher(load_whole(x, i, at + 2 * LANES), c), _higher(load_whole(x, i, at + 3 * LANES), d)
        at += 4 * LANES
    while at < end:
        a = _higher(load(x, i, at, -math.inf), a)
        at += LANES
    return largest(_higher(_higher(a, b), _higher(c, d)))


def part_size() -> int:
    """The columns that are searched for their largest entry, and then summed up while they are in the cache."""
    return GPU_PART if ON_GPU else PART


def peak_between(x: Matrix, i: int, begin: int, end: int) -> Any:
    """The largest entry of a part, for the whole team. NaN is passed over."""
    if not ON_GPU:
        return _largest_between(x, i, begin, end)
    peaks = cast(-math.inf, x)
    for c in range(begin + rank() * LANES, end, team() * LANES):
        peaks = _higher(load(x, i, c), peaks)
    return team_max(largest(peaks))


def first_at(x: Matrix, i: int, begin: int, end: int, value: Any) -> int:
    """The first column of a part that holds `value`, which one must."""
    found = end
    for c in range(begin + rank() * LANES, end, team() * LANES):
        is_equal = load(x, i, c, math.nan) == value
        if any_of(is_equal):
            found = c - int(largest(where(is_equal, -cast(positions(x), x), -LANES)))
            break
    return -team_max(-found)


def _summary_in_parts(x: Matrix, i: int) -> tuple[float, float]:
    width = x.shape[1]
    top = -math.inf
    others = 0.0
    ties = 0.0
    for begin in range(0, width, PART):
        end = min(begin + PART, width)
        peak = max(_largest_between(x, i, begin, end), type_of(x)(top))
        if peak > top:
            others = (others + ties) * math.exp(top - peak) if begin else 0.0
            ties = 0.0
            top = peak
        sums = counts = cast(0, x)
        for c in range(begin, end, LANES):
            prefetch_vector(x, i, c + PART)
            value = load(x, i, c, -math.inf)
            sums = where(value == peak, sums, sums + exp_nonpositive(value - peak))
            counts = where(value == peak, counts + 1, counts)
        others += total(sums)
        ties += total(counts)
    return top, others + (ties - 1)


def _aligned_columns(x: Matrix, i: int) -> tuple[int, int]:
    """The columns that a GPU's aligned vectors cover. Rows of an odd width begin anywhere."""
    begin = min(until_aligned(x, i, 0) & (LANES - 1), x.shape[1])
    return begin, x.shape[1] - ((x.shape[1] - begin) & (LANES - 1))


def _summary_by_team(x: Matrix, i: int) -> tuple[Any, Any]:
    """Each thread sums up its own entries in one read, two vectors at a time. The team then merges them."""
    real = type_of(x)
    step = team() * LANES
    begin, end = _aligned_columns(x, i)
    top = real(-math.inf)
    others = real(0)
    ties = real(0)
    nothing = cast(-math.inf, x)
    for c in range(begin + rank() * LANES, end, 2 * step):
        a = load_whole(x, i, c)
        b = load_whole(x, i, c + step) if c + step < end else nothing
        peak = largest(_higher(b, _higher(a, nothing)))
        if peak > top:
            others = (others + ties) * math.exp(top - peak)
            ties = real(0)
            top = peak
        others += total(where(a == top, 0, exp_nonpositive(a - top)) + where(b == top, 0, exp_nonpositive(b - top)))
        if peak == top:
            ties += total(cast(a == top, x) + cast(b == top, x))
    rest = others + (ties - real(1))
    for k in range(rank(), begin + x.shape[1] - end, team()):
        value = x[i, k if k < begin else end + k - begin]
        top, rest = merge(top, rest, value, real(0), real(1))
    distance = team() >> 1
    while distance:
        top, rest = merge(top, rest, exchange(top, rank() ^ distance), exchange(rest, rank() ^ distance), real(1))
        distance >>= 1
    return top, rest


def summary(x: Matrix, i: int) -> tuple[Any, Any]:
    """(top, rest) of a row. In a row that holds NaN, `rest` is NaN."""
    if ON_GPU:
        return _summary_by_team(x, i)
    return _summary_in_parts(x, i)


def _scaled(logits: Vector, form: Any) -> Vector:
    top, scale, less = form
    return fma(exp_nonpositive(logits - top), scale, -less)


def scaled_softmax(x: Matrix, i: int, top: Any, scale: Any, less: Any, dx: Matrix) -> None:
    """dx[i] = exp(x[i] − top) · scale − less. `dx` may be `x`."""
    real = type_of(x)
    width = x.shape[1]
    form = cast(top, x), cast(scale, x), cast(less, x)
    if ON_GPU:
        begin, end = _aligned_columns(x, i)
        last = begin + ((end - begin) // LANES - 1 - rank()) * LANES
        for c in range(last, begin - 1, -team() * LANES):  # backwards, as the end of the row is still in the cache
            store_whole(dx, i, c, _scaled(load_whole(x, i, c), form))
        for k in range(rank(), begin + width - end, team()):
            c = k if k < begin else end + k - begin
            dx[i, c] = math.exp(x[i, c] - real(top)) * real(scale) - real(less)
    else:
        for c in range(0, width, LANES):
            store(dx, i, c, _scaled(load(x, i, c, top), form))


def mean_of(x: Matrix, i: int) -> float:
    """The mean of a row."""
    sums = for_sums(cast(0, x))
    for c in range(rank() * LANES, x.shape[1], team() * LANES):
        sums += for_sums(load(x, i, c))
    return team_sum(total(sums)) / x.shape[1]


def clear(dx: Matrix, i: int) -> None:
    for c in range(rank(), dx.shape[1], team()):
        dx[i, c] = 0


def softmax_loss(i: int, x: Matrix, targets: Targets, loss: Matrix) -> bool:
    count = counted_labels(targets, i, x.shape[1])
    value = 0.0
    if count > 0:
        top, rest = summary(x, i)
        for t in range(targets.labels.shape[1] if rank() == 0 else 0):
            if targets.labels[i, t] != targets.ignored:
                value += top - x[i, targets.labels[i, t]]
        value = value / count + math.log1p(rest)
    if rank() == 0:
        loss[i, 0] = value
    return count == BAD


class Slopes(NamedTuple):
    dy: Matrix
    at_labels: Matrix
    """Scratch [N, NT], which gets the gradient at the labels."""
    dx: Matrix
    """It may be the logits themselves."""
    smoothing: float = 0.0


def softmax_gradient(i: int, x: Matrix, targets: Targets, slopes: Slopes) -> bool:
    dy, at_labels, dx, smoothing = slopes
    count = counted_labels(targets, i, x.shape[1])
    labels = targets.labels
    real = type_of(x)
    if count <= 0:
        clear(dx, i)
        return count == BAD
    top, rest = summary(x, i)
    scale = dy[i, 0] / (real(1) + rest)
    moved = dy[i, 0] * smoothing if smoothing else 0.0  # from the labels to all the classes
    less = moved / x.shape[1]
    for t in range(rank(), labels.shape[1], team()):
        if labels[i, t] != targets.ignored:
            times = 0
            for other in range(labels.shape[1]):
                times += labels[i, other] == labels[i, t]
            # softmax − share, in an order that does not cancel where the softmax is nearly 1
            share = times / count
            plain = (math.exp(x[i, labels[i, t]] - top) - share - share * rest) * scale
            at_labels[i, t] = plain + (moved * share - less)
    team_barrier()  # so that the labels' logits are read before `dx`, which may be `x`, is written
    scaled_softmax(x, i, top, scale, less, dx)
    team_barrier()  # so that no thread's softmax overwrites the labels' entries
    for t in range(labels.shape[1] if rank() == 0 else 0):
        if labels[i, t] != targets.ignored:
            dx[i, labels[i, t]] = at_labels[i, t]
    return False


def run_softmax(
    launcher: Launcher,
    kernel: Kernel,
    arrays: tuple[Any, ...],
    *args: Any,
    peeled: bool = False,
    also: tuple[Any, ...] = (),
    most: int = 1024,
) -> None:
    """Run a kernel that goes through the rows of `arrays`, and reads some of `also`.

    A wide row gets a large team, of up to `most` threads. Each of 1,024 has only 64 registers.
    """
    x = arrays[0]
    lanes = launcher.lanes_for(*arrays, *also, peeled=peeled and x.shape[1] >= 256)
    size = launcher.team_for(x.shape[1] // (4 * lanes))
    size = max(size, launcher.team_for(x.shape[1] // (32 * lanes), most if len(arrays) > 1 else 256))
    launcher.run(kernel, len(x), ROW_COST + 4 * len(arrays) * x.shape[1], *args, team=size, lanes=lanes)
