"""What both devices share: every kind of tree written out as paths, the formulas of a step, and the passes' frame."""

from typing import Any, NamedTuple

import numpy as np

from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    Vector,
    exp_nonpositive,
    expm1_nonpositive,
    log1p_unit,
    present,
    rank,
    team,
    where,
)
from opcli.kernels.tables import Picks, RowIndex, locate, row_index
from opcli.kernels.targets import Targets, counts
from opcli.ops.hierarchical_sigmoid import CLIP, DRIFT, trusts_pre_out
from opcli.ops.job import Block, Pass

LN2 = 0.6931471805599453
ENDED, PADDING = -1, -2  # slots past the end of a path, and those of a row that does not count


class Tree(NamedTuple):
    targets: Targets
    classes: int
    """0 if `table` and `code` have a row for each row, and not for each class."""
    table: Matrix
    """The nodes of each path, or None for the default tree."""
    code: Matrix
    lookup: RowIndex


class Paths(NamedTuple):
    slots: Matrix
    """[N, L] rows of the W that is held."""
    bits: Matrix


class Model(NamedTuple):
    x: Matrix
    w: Matrix
    bias: Matrix
    compat: bool


class Slopes(NamedTuple):
    stored: Matrix
    """The PreOut to check, or None."""
    is_trusted: bool
    """The slopes come from `stored`, and not from z."""
    dy: Matrix
    dz: Matrix
    dx: Matrix


def write_path(i: int, tree: Tree, paths: Paths, first: int) -> bool:
    """Write row i's path into `paths`, which begin with the row `first`.

    This checks every index, so the arithmetic checks none. A bad step is left out.
    """
    at = i - first
    live = counts(tree.targets, i)
    path = tree.targets.labels[i, 0] if tree.classes else i
    depth = paths.slots.shape[1]
    bad = live and tree.classes > 0 and (path < 0 or path >= tree.classes)
    if bad or not live:
        for j in range(rank(), depth, team()):
            paths.slots[at, j] = PADDING
            paths.bits[at, j] = 0
    elif present(tree.table):
        for j in range(rank(), depth, team()):
            node = tree.table[path, j] + 0
            bit = tree.code[path, j] + 0
            wrong = node >= 0 and (
                node >= tree.lookup.height or bit >> 1 != 0 or (j > 0 and tree.table[path, j - 1] < 0)
            )
            paths.slots[at, j], paths.bits[at, j] = (
                (ENDED, 0) if wrong or node < 0 else (locate(node, tree.lookup), bit)
            )
            bad |= wrong
    else:
        position = (path + tree.classes) >> rank()
        for j in range(rank(), depth, team()):
            paths.slots[at, j] = locate((position >> 1) - 1, tree.lookup) if position > 1 else ENDED
            paths.bits[at, j] = position & 1
            position >>= team()
    return bad


def softplus_and_loss(z: Vector, is_one: Vector) -> tuple[Vector, Vector]:
    """softplus(z) − bit·z is softplus(±z), and softplus(v) = max(v, 0) + log1p(exp(−|v|))."""
    size = where(abs(z) > CLIP, CLIP, abs(z))
    tail = log1p_unit(exp_nonpositive(-size))
    return where(z > 0, size + tail, tail), where(where(is_one, -z, z) > 0, size + tail, tail)


def _slope(z: Vector, is_one: Vector, dy: Any, compat: bool) -> Vector:
    """sigmoid(z) − bit is ±sigmoid(±z), which does not cancel."""
    cut = abs(z) > CLIP
    small = exp_nonpositive(-where(cut, CLIP, abs(z)))
    size = where(where(is_one, -z, z) > 0, 1, small) / (1 + small) * dy
    return where(cut & (not compat), 0, where(is_one, -size, size))


def slope(z: Vector, stored: Vector, is_one: Vector, slopes: Slopes, i: int, compat: bool) -> Vector:
    """From a softplus, sigmoid(z) is 1 − exp(−softplus(z))."""
    if present(slopes.stored) and slopes.is_trusted:
        return where(is_one, -exp_nonpositive(-abs(stored)), -expm1_nonpositive(-abs(stored))) * slopes.dy[i, 0]
    return _slope(z, is_one, slopes.dy[i, 0], compat)


def disagrees(z: Vector, stored: Vector, slopes: Slopes) -> Vector:
    if slopes.is_trusted:
        return stored < 0
    fresh = softplus_and_loss(z, z > 0)[0]
    return ~(abs(stored - fresh) <= (1 + fresh) * DRIFT) & (z == z)


class AlongPaths(Pass[Any]):
    launcher: Launcher

    def prepare(self) -> None:
        plan = self.plan
        self.lookup = row_index(self.launcher, self.job.table_rows.get("W"), plan["R"])
        self.is_summing = "W@GRAD" in plan.outputs or "Bias@GRAD" in plan.outputs
        if self.is_summing:
            self.sums = self.row_sums("W")

    def unpack(self, block: Block) -> tuple[Tree, Model]:
        plan = self.plan
        if "PathTable" in block:
            tree = Tree(block.targets, 0, block["PathTable"], block["PathCode"], self.lookup)
        else:
            tree = Tree(block.targets, plan["C"], block.get("ClassPathTable"), block.get("ClassPathCode"), self.lookup)
        return tree, Model(block["X"], block["W"], block.get("Bias"), plan.compat)

    def room_for_paths(self, block: Block) -> Paths:
        shape = len(block.rows), self.plan["L"]
        return Paths(self.launcher.empty(shape, np.int64), self.launcher.empty(shape, np.int8))

    def room_for_slopes(self, block: Block) -> Slopes:
        dz = self.launcher.empty((len(block.rows), self.plan["L"]), self.plan.dtype)
        return Slopes(block.get("PreOut"), trusts_pre_out(self.plan), block["Out@GRAD"], dz, block.get("X@GRAD"))

    def add(self, paths: Paths, dz: Any, x: Any, keys: Any = None) -> None:
        if self.is_summing:
            self.sums.add(Picks(paths.slots, dz, x), keys)

    def finish(self) -> dict[str, Any]:
        return dict(zip(("W@GRAD", "Bias@GRAD"), self.sums.finish(), strict=True)) if self.is_summing else {}
