"""The frame of the losses on logits X·Wᵀ that never exist: the rows that count, and a sweep of panels over each W.

A sweep folds each panel into a running summary of each row. The gradient needs the finished summary, so a second sweep
computes the panels again, unless one panel can hold all the classes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels import panels
from opcli.kernels.launch import Launcher
from opcli.kernels.panels import Head
from opcli.kernels.tables import gather
from opcli.ops.declare import HeadNames
from opcli.ops.job import Block, Pass, Slab

PANEL_ROWS = 1024  # the most on the CPU; a GPU's larger panels have more in proportion


class Tile(NamedTuple):
    """The same rows and classes, for each of the operator's heads."""

    rows: slice
    """Among those that count."""
    slab: Slab
    """The first head's part of W, and of its gradient."""
    products: list[Any]
    heads: list[Head]


class Sweeps(Pass[Launcher]):
    def gather_rows(self, block: Block, rows: Any) -> Any:
        """Gather these rows of each X. Returns each row's place among them, or −1."""
        launcher = self.launcher
        places = np.full(len(block.rows), -1)
        places[rows] = np.arange(len(rows))
        self.rows = launcher.put(rows)
        self.xs = [
            gather(launcher, block[each.features], self.plan.dtype, self.rows) for each in self.plan.operator.heads
        ]
        return launcher.put(places)

    def head(self, block: Block, names: HeadNames, first: int, count: int) -> Head:
        bias = block[names.bias][first : first + count].reshape(1, -1) if names.bias in block else None
        return Head(bias, self.plan.attrs[names.scale], self.plan.attrs[names.cap])

    def sweep(self, block: Block, columns: int, summing: bool = False) -> Iterator[Tile]:
        launcher = self.launcher
        dtype = self.plan.dtype
        sides = self.plan.operator.heads
        all_slabs = zip(*(block[names.weight].slabs(summing) for names in sides), strict=True)
        for slabs in all_slabs if len(self.rows) else ():
            for part in panels.spans(len(slabs[0].values), columns):
                ws = [slab.values[part] for slab in slabs]
                ws = [w if w.dtype == dtype else gather(launcher, w, dtype) for w in ws]
                own = Slab(slabs[0].first + part.start, ws[0], None if slabs[0].sums is None else slabs[0].sums[part])
                heads = [self.head(block, names, own.first, len(ws[0])) for names in sides]
                for rows in panels.spans(len(self.rows), panels.panel_rows(launcher, len(ws[0]), dtype)):
                    products = [panels.logits(launcher, x[rows], w) for x, w in zip(self.xs, ws, strict=True)]
                    yield Tile(rows, own, products, heads)

    def columns(self) -> int:
        """Of a panel. Neither it nor its part of W is much larger than the device likes."""
        entries = self.launcher.panel_bytes // self.plan.dtype.itemsize
        rows = min(len(self.rows), PANEL_ROWS * math.isqrt(entries >> 21 or 1))
        return max(entries // max(rows, *(x.shape[1] // 2 for x in self.xs), 1), 64)

    def summarise(self, block: Block) -> None:
        """Fold every panel into the rows' summaries."""
        raise NotImplementedError


class Gradient(Sweeps):
    def prepare(self) -> None:
        is_wanted = "Bias@GRAD" in self.plan.outputs
        self.dbias = self.launcher.zeros((self.plan["K"], 1), self.plan.dtype) if is_wanted else None

    def slopes(self, block: Block, tile: Tile, is_whole: bool) -> None:
        """Turn the first head's products into their gradient. If `is_whole`, they have yet to be summarised."""
        raise NotImplementedError

    def _holds_all_classes(self, block: Block) -> bool:
        """Whether one panel can, with rows enough, and without a large copy of W in a wider type."""
        plan = self.plan
        launcher = self.launcher
        tables = [plan.inputs[names.weight] for names in plan.operator.heads]
        copied = sum(plan["K"] * slot.width * plan.dtype.itemsize for slot in tables if slot.dtype != plan.dtype)
        enough = panels.panel_rows(launcher, plan["K"], plan.dtype) >= min(len(self.rows), panels.LEAST_ROWS)
        return block["W"].is_whole and enough and copied <= 8 * launcher.panel_bytes

    def differentiate(self, block: Block, places: Any) -> None:
        launcher = self.launcher
        dtype = self.plan.dtype
        x = self.xs[0]
        if not (is_whole := self._holds_all_classes(block)):
            self.summarise(block)
        dx = launcher.zeros(x.shape, dtype) if "X@GRAD" in block else None
        ones = None if self.dbias is None else panels.ones(launcher, len(x), dtype)
        for tile in self.sweep(block, self.plan["K"] if is_whole else self.columns(), "W@GRAD" in self.plan.outputs):
            self.slopes(block, tile, is_whole)
            first, w, dw = tile.slab
            dz = tile.products[0]
            if dx is not None:
                launcher.matmul(dz, w, dx[tile.rows], add=True)
            if dw is not None:
                launcher.matmul(dz, x[tile.rows], dw, flip_a=True, add=True)
            if self.dbias is not None and ones is not None:
                launcher.matmul(dz, ones[tile.rows], self.dbias[first : first + len(w)], flip_a=True, add=True)
        if dx is not None:
            gather(launcher, dx, dtype, places, out=block["X@GRAD"])

    def finish(self) -> dict[str, Any]:
        return {"Bias@GRAD": self.dbias}
