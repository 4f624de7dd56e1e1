"""Holds a gradient against central differences of the forward pass, all in float64.

Outputs are subtracted entry by entry before they are weighted and summed, so a large output that a step
does not move adds no error. Rows, or sequences, do not affect each other, so one forward pass steps an
entry in each of them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from opcli.checks.problem import dense
from opcli.checks.tolerance import is_stand_in
from opcli.errors import InputError
from opcli.host import Array, distinct, is_float
from opcli.ops.case import Tensors
from opcli.ops.declare import Operator
from opcli.ops.tensors import GRAD, Role, Tensor
from opcli.storage.spelling import level_name

Evaluate = Callable[[Tensors, bool], Tensors]
"""Takes tensors, and whether the gradient is wanted."""
ROUNDING = 16 * 2.0**-53
KINK = 1e-2  # one-sided slopes that differ by this share do not belong to one smooth curve
SMALL = 8192  # entries; of a larger tensor this many are sampled
DIRECTIONS = 3
WIDEST_DIRECTION = 1 << 21
WORK = 2e8  # entries that the forward passes for one tensor may go through
CALL = 5e4  # what one pass costs besides, in entries


@dataclass(frozen=True)
class Settings:
    eps: float = 1e-6
    rtol: float = 1e-5
    atol: float = 0.0
    seed: int = 0


@dataclass
class Result:
    tensor: str
    entries: int
    checked: int = 0
    skipped: int = 0
    failed: int = 0
    directions: int = 0
    """Random directions, each of which also counts as checked or skipped."""
    error: float = 0.0
    """At the worst place, relative to the tolerance: above 1 fails."""
    position: list[int] | str | None = None
    kernel: float | None = None
    numeric: float | None = None

    @property
    def passed(self) -> bool:
        return self.failed == 0 and (self.checked > 0 or self.entries == 0)


class Slopes(NamedTuple):
    central: Array
    spread: Array  # between the two one-sided slopes
    size: Array  # of the terms, before they cancel
    noise: Array  # what rounding may contribute


class Check:
    """`tensors` are float64, with one leading axis and at most one level of LoD. A step changes them for a while."""

    def __init__(self, operator: Operator, tensors: Tensors, evaluate: Evaluate, settings: Settings) -> None:
        self.operator = operator
        self.tensors = tensors
        self.evaluate = evaluate
        self.settings = settings
        self.rng = np.random.default_rng(settings.seed)
        self.forward = partial(evaluate, tensors, False)
        output = self.forward()[operator.differentiated]
        self.shape = output.shape
        self.base = output.reshape(len(output), math.prod(output.shape[1:]))
        self.all_finite = all(np.isfinite(value).all() for value in tensors.values())
        self.usable = np.isfinite(self.base) & ~is_stand_in(self.base, self.base.dtype)
        self.random = self.rng.normal(size=self.base.shape)
        self._watch(self.usable)

    def _watch(self, outputs: Array) -> None:
        """Check the gradient of a random weighted sum of these entries of the output."""
        self.live = outputs
        self.weights = np.where(outputs, self.random, 0)
        self.levels = np.where(outputs, np.abs(self.weights * self.base), 0)
        incoming = {self.operator.incoming.name: self.weights.reshape(self.shape)}
        self.gradients = self.evaluate(self.tensors | incoming, True)

    def _gradient(self, tensor: Tensor) -> Array:
        return dense(self.gradients, tensor.name + GRAD).reshape(-1)

    @contextmanager
    def _around_kinks(self, tensor: Tensor, at: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Step all of `at` in a random direction, and meanwhile watch only the outputs that move smoothly."""
        values = self.tensors[tensor.name].reshape(-1)
        steps = self._steps(tensor, values[at], self._typical(values)) * self.rng.uniform(-1, 1, len(at))
        steps = np.where(steps != 0, (values[at] + steps) - values[at], 0)
        up, down = self._moves(values, at, steps, slice(None))
        smooth = np.abs(up - down) <= 1e-3 * (np.abs(up) + np.abs(down)) + 2 * ROUNDING * self.levels
        before = self.live, self.weights, self.levels, self.gradients
        if not smooth.all():
            self._watch(self.live & smooth)
        yield steps, np.where(smooth, up, 0), np.where(smooth, down, 0)
        self.live, self.weights, self.levels, self.gradients = before

    def _moves(self, values: Array, at: Array, steps: Array, rows: Array | slice) -> tuple[Array, Array]:
        """How far these rows of the output rise with the steps, and fall without them, times their weights."""
        before = values[at]
        moves = []
        for sign in (1, -1):
            values[at] = before + sign * steps
            try:
                output = self.forward()[self.operator.differentiated].reshape(self.base.shape)[rows]
            except InputError:  # the step left the operator's domain
                output = np.full_like(self.base[rows], np.nan)
            moves.append(np.where(self.live[rows], sign * (output - self.base[rows]) * self.weights[rows], 0))
        values[at] = before
        return moves[0], moves[1]

    @staticmethod
    def _slopes(up: Array, down: Array, levels: Array, steps: Array | float) -> Slopes:
        rounded = (levels * ((up != 0) | (down != 0))).sum(1) + levels.max(1, initial=0)
        central = (up + down).sum(1) / (2 * steps)
        size = (np.abs(up) + np.abs(down)).sum(1) / (2 * steps)
        return Slopes(central, np.abs(up - down).sum(1) / steps, size, ROUNDING * rounded / steps)

    def _judge(
        self, result: Result, kernel: Array, slopes: Slopes, scale: float, places: Callable[[int], object]
    ) -> Array:
        """Count what can be judged, and return the mask of what cannot."""
        error = np.abs(kernel - slopes.central)
        tolerance = self.settings.rtol * slopes.size + self.settings.atol + slopes.noise
        kinked = slopes.spread > KINK * slopes.size + 2 * slopes.noise
        explained = (error > tolerance) & (error <= tolerance + slopes.spread)  # by a slight kink
        drowned = (slopes.noise > KINK * scale) & (scale > 0) & (error <= tolerance)
        unknown = ~np.isfinite(slopes.central + slopes.noise) | (~np.isfinite(kernel) & (not self.all_finite))
        unclear = kinked | explained | drowned | unknown
        excess = np.where(unclear, -1, np.where(error == 0, 0, np.nan_to_num(error / tolerance, nan=math.inf)))
        result.checked += int((~unclear).sum())
        result.failed += int((excess > 1).sum())
        if len(excess) and (excess.max() > result.error or (excess.max() == 0 and result.position is None)):
            worst = int(excess.argmax())
            result.error = float(excess[worst])
            result.position = places(worst)  # type: ignore[assignment]
            result.kernel = float(kernel[worst])
            result.numeric = float(slopes.central[worst])
        return unclear

    def _sample(self, gradient: Array, count: int) -> Array:
        """Half where the gradient is not 0, and half anywhere; in random order."""
        if gradient.size <= count:
            return self.rng.permutation(gradient.size)
        active = np.flatnonzero(gradient)
        chosen = self.rng.choice(active, min(count // 2, len(active)), replace=False)
        anywhere = self.rng.integers(0, gradient.size, count - len(chosen))
        return self.rng.permutation(distinct(np.append(chosen, anywhere)))

    def _units(self, tensor: Tensor, at: Array) -> Array:
        """The row of the output that each entry can move. A table's can move all, which counts as one."""
        values = self.tensors[tensor.name]
        if tensor.role is not Role.ROW:
            return np.zeros_like(at)
        rows = at // (values.size // len(values))
        if not self.operator.pools:
            return rows
        return np.searchsorted(self.tensors[level_name(self.operator.inputs[0].name, 0)], rows, "right") - 1

    def _turns(self, units: Array) -> Array:
        """For each entry, how many before it have the same unit."""
        order = np.argsort(units, kind="stable")
        turns = np.empty_like(units)
        turns[order] = np.arange(len(units)) - np.searchsorted(units[order], units[order])
        return turns

    def _steps(self, tensor: Tensor, values: Array, floor: float) -> Array:
        steps = self.settings.eps * np.maximum(np.abs(values), 0 if tensor.numerics.positive else floor)
        return np.where(np.isfinite(values), (values + steps) - values, 0)

    def _entries(self, result: Result, tensor: Tensor, at: Array, floor: float, scale: float) -> Array:
        """Step each entry of `at`. Returns those that could not be judged."""
        shape = self.tensors[tensor.name].shape
        values = self.tensors[tensor.name].reshape(-1)
        units = self._units(tensor, at)
        steps = self._steps(tensor, values[at], floor)
        turns = self._turns(units)
        measured = np.empty((4, len(at)))
        for turn in range(turns.max(initial=-1) + 1):
            now = np.flatnonzero(turns == turn)
            rows = units[now] if tensor.role is Role.ROW else slice(None)
            up, down, levels = (
                term.reshape(len(now), -1)
                for term in (*self._moves(values, at[now], steps[now], rows), self.levels[rows])
            )
            measured[:, now] = self._slopes(up, down, levels, steps[now])

        def place(k: int) -> list[int]:
            return [int(i) for i in np.unravel_index(at[k], shape)]

        return at[self._judge(result, self._gradient(tensor)[at], Slopes(*measured), scale, place)]

    def _direction(self, result: Result, tensor: Tensor, gradient: Array) -> None:
        """Step many entries at once, which shows a gradient that is missing where the sample did not look."""
        eps = self.settings.eps
        whole = gradient.size <= WIDEST_DIRECTION
        at = np.arange(gradient.size) if whole else np.sort(self._sample(gradient, WIDEST_DIRECTION))
        at = at if self.all_finite else at[np.isfinite(gradient[at])]
        with self._around_kinks(tensor, at) as (steps, up, down):
            slopes = self._slopes(up.reshape(1, -1), down.reshape(1, -1), self.levels.reshape(1, -1), eps)
            kernel = np.where(steps != 0, self._gradient(tensor)[at] * steps, 0).sum(keepdims=True) / eps
        # Terms of random sign add up as the root of their squares. Their plain sum would excuse too much.
        size = np.sqrt(np.square(up + down).sum()).reshape(1) / (2 * eps)
        count = math.sqrt(max(int(np.count_nonzero(up)), 1))
        slopes = Slopes(slopes.central, slopes.spread / count, size, slopes.noise / count)
        result.directions += 1
        unclear = self._judge(result, kernel, slopes, float(slopes.size[0]), lambda _: f"direction {result.directions}")
        result.skipped += int(unclear.sum())

    @staticmethod
    def _typical(values: Array) -> float:
        sizes = np.abs(values[:: len(values) // 4096 + 1])
        sizes = sizes[(sizes > 0) & (sizes < 1e19)]
        return float(np.median(sizes)) if len(sizes) else 1.0

    def tensor(self, tensor: Tensor) -> Result:
        values = self.tensors[tensor.name]
        result = Result(tensor.name, values.size)
        if values.size == 0:
            return result
        gradient = self._gradient(tensor)
        rows = sum(
            self.tensors[t.name].size for t in self.operator.inputs if t.role is Role.ROW and t.name in self.tensors
        )
        passes = max(int(WORK / (CALL + 8 * (rows + self.base.size))), 8)
        at = self._sample(gradient, SMALL)
        turns = self._turns(self._units(tensor, at))
        if values.size > SMALL or turns.max() >= passes:
            at = self._sample(gradient, min(SMALL, values.size // 2) if tensor.role is Role.ROW else min(passes, 512))
            at = at[self._turns(self._units(tensor, at)) < min(passes, 512)]
        sampled = len(at) < values.size
        scale = float(np.abs(gradient[np.isfinite(gradient)]).max(initial=0))
        # A step in proportion to a tiny value drowns in rounding; a larger one may cross a kink. Try both.
        for floor in (1.0,) if tensor.numerics.positive else (1.0, min(self._typical(values.reshape(-1)), 1.0) / 100):
            at = self._entries(result, tensor, at, floor, scale)
        if len(at) and tensor.role is not Role.ROW:  # one row at a kink must not hide a table's entry for all rows
            with self._around_kinks(tensor, at):
                if self.live.any():
                    at = self._entries(result, tensor, at, 1.0, scale)
        result.skipped += len(at)
        for _ in range(DIRECTIONS if sampled else 0):
            self._direction(result, tensor, gradient)
        return result


def check_gradient(operator: Operator, tensors: Tensors, evaluate: Evaluate, settings: Settings) -> list[Result]:
    own = {
        name: np.array(value, "f8", order="C") if is_float(value.dtype) else value for name, value in tensors.items()
    }
    with np.errstate(all="ignore"):
        check = Check(operator, own, evaluate, settings)
        return [check.tensor(tensor) for tensor in operator.inputs if tensor.grad and tensor.name in own]
