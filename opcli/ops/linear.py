"""The frame of the losses on logits X·Wᵀ that never exist: the rows that count, and a sweep of panels over each W.

A sweep folds each panel into a running summary of each row. The gradient needs the finished summary, so a second sweep
computes the panels again, unless some rows' panels for all the classes can be kept.

On a GPU, 16-bit factors are multiplied as they are, with float32 sums. The slopes are then rounded to their type.
"""

import math
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opcli.host import widened
from opcli.kernels import pair_products, panels
from opcli.kernels.launch import Launcher
from opcli.kernels.panels import Head
from opcli.kernels.tables import gather
from opcli.ops.declare import HeadNames
from opcli.ops.job import Block, Pass
from opcli.ops.plan import Plan

ALIGNED = 8  # classes
HIGHEST_SLOPE = 14  # the power of two to which slopes are scaled in float16
PANEL_ROWS = 1024  # the most on the CPU; a GPU's larger panels have more in proportion


class Classes(NamedTuple):
    """The same range of classes, for each of the operator's heads."""

    first: int
    ws: list[Any]
    heads: list[Head]
    dw: Any
    """Their rows of the first head's gradient, or None."""


class Tile(NamedTuple):
    rows: slice
    """Among those that count."""
    classes: Classes
    products: list[Any]


class Stage(Enum):
    """What has been done for a tile whose slopes are wanted."""

    NOTHING = "it has all the classes, and is yet to be folded into the summaries"
    SUMMARISED = "the summaries are complete, and its products are new"
    FOLDED = "the summaries are complete, and its products have become logits"


def _are_all_wide(plan: Plan) -> bool:
    return all(plan.inputs[names.weight].dtype == plan.dtype for names in plan.operator.heads)


class Sweeps(Pass[Launcher]):
    def gather_rows(self, block: Block, rows: Any) -> Any:
        """Gather these rows of each X. Returns each row's place among them, or −1."""
        launcher = self.launcher
        places = np.full(len(block.rows), -1)
        places[rows] = np.arange(len(rows))
        self.counted = rows
        self.rows = launcher.put(rows)
        self.xs = []
        """For each head, the rows in the type in which `matmul` takes them."""
        self.paired_xs: list[Any] = []
        """For each head, the same rows in bfloat16 if they are multiplied so, and else None."""
        for names in self.plan.operator.heads:
            x = block[names.features]
            stored = self.plan.inputs[names.weight].dtype
            self.xs.append(gather(launcher, x, launcher.factor_type(x.dtype, stored, self.plan.dtype), self.rows))
            is_paired = pair_products.can_multiply(launcher, x.dtype, stored, x.shape[1])
            self.paired_xs.append(gather(launcher, x, x.dtype, self.rows) if is_paired else None)
        return launcher.put(places)

    def head(self, block: Block, names: HeadNames, first: int, count: int) -> Head:
        bias = block[names.bias][first : first + count].reshape(1, -1) if names.bias in block else None
        return Head(bias, self.plan.attrs[names.scale], self.plan.attrs[names.cap])

    def _loose_classes(self, count: int) -> int:
        """Tensor cores are much quicker on rows of a multiple of 16 bytes, so a few last classes are a panel."""
        return count % ALIGNED if count > 64 * ALIGNED and any(x.itemsize == 2 for x in self.xs) else 0

    def _spans(self, count: int, columns: int) -> list[slice]:
        bulk = count - self._loose_classes(count)
        return [*panels.spans(bulk, columns), *([slice(bulk, count)] if bulk < count else [])]

    def ranges(self, block: Block, columns: int, summing: bool = False) -> Iterator[Classes]:
        """With each W in its stored type."""
        sides = self.plan.operator.heads
        all_slabs = zip(*(block[names.weight].slabs(summing) for names in sides), strict=True)
        for slabs in all_slabs if len(self.rows) else ():
            for part in self._spans(len(slabs[0].values), columns):
                first = slabs[0].first + part.start
                heads = [self.head(block, names, first, part.stop - part.start) for names in sides]
                dw = None if slabs[0].sums is None else slabs[0].sums[part]
                yield Classes(first, [slab.values[part] for slab in slabs], heads, dw)

    def like(self, x: Any, w: Any) -> Any:
        """`w` in the type of `x`, which is its own or a wider one."""
        return w if w.itemsize == x.itemsize else gather(self.launcher, w, x.dtype)

    def as_factors(self, classes: Classes) -> Classes:
        """With each W in the type in which it is multiplied."""
        if self.plan.kept[_are_all_wide]:
            return classes
        is_strip = len(classes.ws[0]) >= pair_products.STRIP
        sides = zip(self.xs, self.paired_xs, classes.ws, strict=True)
        return classes._replace(
            ws=[w if paired is not None and is_strip else self.like(x, w) for x, paired, w in sides]
        )

    def tile(self, rows: slice, classes: Classes) -> Tile:
        products = []
        for x, paired_x, w in zip(self.xs, self.paired_xs, classes.ws, strict=True):
            if w.itemsize == x.itemsize:
                products.append(panels.logits(self.launcher, x[rows], w, self.plan.dtype))
            else:
                products.append(pair_products.logits(self.launcher, paired_x[rows], w))
        return Tile(rows, classes, products)

    def sweep(self, block: Block, columns: int, summing: bool = False) -> Iterator[Tile]:
        for classes in map(self.as_factors, self.ranges(block, columns, summing)):
            most = panels.panel_rows(self.launcher, len(classes.ws[0]), self.plan.dtype)
            yield from (self.tile(rows, classes) for rows in panels.spans(len(self.rows), most))

    def columns(self) -> int:
        """Of a panel. Neither it nor its part of W is much larger than the device likes."""
        entries = self.launcher.panel_bytes // self.plan.dtype.itemsize
        rows = min(len(self.rows), PANEL_ROWS * math.isqrt(entries >> 21 or 1))
        return max(entries // max(rows, *(x.shape[1] // 2 for x in self.xs), 1), 64)

    def fold(self, block: Block, tile: Tile) -> None:
        """Turn a tile's products into logits, and add them to the rows' summaries."""
        raise NotImplementedError

    def summarise(self, block: Block) -> None:
        for tile in self.sweep(block, self.columns()):
            self.fold(block, tile)


class Gradient(Sweeps):
    _has_sums = False
    """An earlier block has added to W's gradient."""

    def prepare(self) -> None:
        is_wanted = "Bias@GRAD" in self.plan.outputs
        self.dbias = self.launcher.zeros((self.plan["K"], 1), self.plan.dtype) if is_wanted else None

    def slopes(self, block: Block, tile: Tile, stage: Stage, dy: Any, dz: Any) -> None:
        """Write the gradient of the first head's products into `dz`, which may be those products."""
        raise NotImplementedError

    def _holds_all_classes(self, block: Block) -> bool:
        """Whether one panel can, with rows enough, and without a large copy of W in a wider type."""
        plan = self.plan
        launcher = self.launcher
        tables = [plan.inputs[names.weight] for names in plan.operator.heads]
        narrow = (slot for slot, x in zip(tables, self.xs, strict=True) if slot.dtype.itemsize != x.itemsize)
        copied = sum(plan["K"] * slot.width * plan.dtype.itemsize for slot in narrow)
        enough = panels.panel_rows(launcher, plan["K"], plan.dtype) >= min(len(self.rows), panels.LEAST_ROWS)
        is_one_panel = block["W"].is_whole and not self._loose_classes(plan["K"])
        return is_one_panel and enough and copied <= 8 * launcher.panel_bytes

    def _kept_tiles(self, block: Block, summing: bool) -> Iterator[Tile]:
        """A few rows at a time. Their logits take at most the room of W's gradient."""
        most = min(max(self.plan["D"] // 2, panels.LEAST_ROWS), PANEL_ROWS)
        ranges = list(self.ranges(block, self.columns(), summing))
        for rows in panels.spans(len(self.rows), most):
            kept = deque[Tile]()
            for classes in ranges:
                self.fold(block, tile := self.tile(rows, self.as_factors(classes)))
                kept.append(tile._replace(classes=classes))
            while kept:
                yield kept.popleft()

    def _tiles(self, block: Block) -> tuple[Stage, Iterator[Tile]]:
        summing = "W@GRAD" in self.plan.outputs
        if self._holds_all_classes(block):
            return Stage.NOTHING, self.sweep(block, self.plan["K"], summing)
        are_held = all(block[names.weight].is_whole for names in self.plan.operator.heads)
        if are_held and self.plan["D"] >= panels.LEAST_ROWS:
            return Stage.FOLDED, self._kept_tiles(block, summing)
        self.summarise(block)
        return Stage.SUMMARISED, self.sweep(block, self.columns(), summing)

    def _scaled(self, dy: Any) -> tuple[Any, float]:
        """The output's gradient times a power of two, and its inverse. Slopes would else underflow in float16."""
        if self.xs[0].dtype != np.float16:
            return dy, 1.0
        values = widened(np.asarray(dy))
        sizes = np.abs(values[self.counted], dtype="f8") * abs(self.plan.attrs[self.plan.operator.heads[0].scale])
        power = min(HIGHEST_SLOPE - math.frexp(sizes.max(initial=0, where=np.isfinite(sizes)))[1], 120)
        with np.errstate(over="ignore"):  # in a row that does not count
            return self.launcher.put(np.ldexp(values, power)), 2.0**-power

    def differentiate(self, block: Block, places: Any) -> None:
        launcher = self.launcher
        dtype = self.plan.dtype
        x = self.xs[0]
        dx = launcher.empty(x.shape, dtype) if "X@GRAD" in block else None
        ones = None if self.dbias is None else panels.ones(launcher, len(x), x.dtype)
        dy, scale = self._scaled(block[self.plan.operator.incoming.name])
        multiply = partial(launcher.matmul, scale=scale)
        stage, tiles = self._tiles(block)
        for tile in tiles:
            first, (w, *_), _, dw = tile.classes
            z = tile.products[0]
            dz = z if x.dtype == dtype else launcher.empty(z.shape, x.dtype)
            self.slopes(block, tile, stage, dy, dz)
            if dx is not None:
                multiply(dz, self.like(x, w), dx[tile.rows], add=first > 0)
            if dw is not None:
                multiply(dz, x[tile.rows], dw, flip_a=True, add=self._has_sums or tile.rows.start > 0)
            if self.dbias is not None and ones is not None:
                multiply(dz, ones[tile.rows], self.dbias[first : first + len(w)], flip_a=True, add=True)
        self._has_sums |= len(x) > 0
        if dx is not None:
            gather(launcher, dx, dtype, places, out=block["X@GRAD"])

    def finish(self) -> dict[str, Any]:
        return {"Bias@GRAD": self.dbias}
