"""sequence-pool on the CPU."""

from typing import NamedTuple

from opcli.kernels import LANES, native
from opcli.kernels.launch import Threads
from opcli.kernels.primitives import Matrix, any_of, count_of, first_of, last_of, load, positions
from opcli.kernels.scalars import last_at_most
from opcli.kernels.signature import DONE, Kernel, scratch
from opcli.kernels.tiles import strip_lanes
from opcli.ops.job import Block
from opcli.ops.plan import Plan
from opcli.ops.sequence_pool import ROOTS, passes
from opcli.ops.sequence_pool.cpu_maxima import maximum
from opcli.ops.sequence_pool.cpu_spread import SPARE, Streamed, spread
from opcli.ops.sequence_pool.cpu_sums import add
from opcli.ops.sequence_pool.rows import (
    COUNT,
    FIRST,
    LAST,
    Cut,
    Pooled,
    Rows,
    Rule,
    bounds,
    has_bad_offsets,
    is_in_pieces,
)

PIECE = 1 << 17  # entries
LONG = 8  # pieces
WORTH_COMPILING = 128 << 10  # bytes; all smaller blocks share two variants of a kernel
TILE = 4096  # entries


def count_mask(s: int, mask: Matrix, cut: Cut, finds_ends: bool, census: Matrix) -> bool:
    """As `take_census`, for whole sequences with a mask alone, which is one row here. A sum needs only the count."""
    count = 0
    first = last = -1
    bad = False
    begin, end = bounds(cut, s)
    for r in range(begin, end, LANES):
        entries = load(mask, 0, r)
        inside = positions(mask) < min(end - r, LANES)
        live = (entries != 0) & inside
        bad |= any_of(live & (entries != 1))
        found = count_of(live)
        if finds_ends:
            first = cut.first + r + first_of(live) if (count == 0) & (found > 0) else first
            last = cut.first + r + last_of(live) if found else last
        count += found
    census[s, COUNT] = count
    census[s, FIRST] = first
    census[s, LAST] = last
    return bad


def has_piece(i: int, cut: Cut) -> bool:
    """A sequence in pieces holds the block's first row, its last, or one at a multiple of `cut.longest`."""
    row = cut.first + min(i * cut.longest, cut.rows - 1)
    return is_in_pieces(cut, last_at_most(cut.offsets, len(cut.offsets) - 1, row))


class Census(passes.Census):
    def __call__(self, block: Block) -> None:
        if "Ids" in block or block.continued or block.unfinished:
            return super().__call__(block)
        census = block["Census"]
        size = 8 * len(block.rows) / len(census) + 128
        mask = block["Mask"].reshape(1, -1)
        finds_ends = self.plan.attrs["pooltype"] not in ROOTS
        self.launcher.run(count_mask, len(census), size, mask, self.cut(block), finds_ends, census)


def _width(plan: Plan) -> int:
    return plan["D"] if "Ids" in plan else plan.inputs["X"].width


class Launch(NamedTuple):
    kernel: Kernel
    row_bytes: int
    """What a row costs."""
    lanes: int
    common_lanes: int
    """Those for a small block."""

    def run(self, cpu: Threads, rows: Rows, cut: Cut, rule: Rule, out: Pooled) -> None:
        kernel, row_bytes, lanes, common_lanes = self
        if cut.rows * row_bytes < WORTH_COMPILING:
            lanes = common_lanes
        if out.owners is None:
            cpu.run(kernel, cut.rows + len(out.values), row_bytes, rows, cut, rule, out, lanes=lanes)
        else:
            cpu.run(kernel, cut.slots, cut.tile * row_bytes / 2, rows, cut, rule, out, lanes=lanes)


def launch_for(plan: Plan, is_max: bool) -> Launch:
    width = _width(plan)
    lane_bytes = plan.dtype.itemsize + (8 if is_max else 0)
    # A masked load fetches every line that its vector spans, which for a row of a table is one miss more.
    is_narrow = "Ids" in plan and width <= LANES // 2 and not is_max
    lanes = LANES // 2 if is_narrow else strip_lanes(width, lane_bytes)
    common_lanes = strip_lanes(min(width, 2 * LANES), lane_bytes)
    return Launch(maximum if is_max else add, width * plan.dtype.itemsize + 64, lanes, common_lanes)


def _launch(plan: Plan) -> Launch:
    return launch_for(plan, plan.attrs["pooltype"] == "MAX")


class Forward(passes.Forward):
    launcher: Threads
    counts_rows = True

    @staticmethod
    def tiling(plan: Plan) -> tuple[int, int]:
        tile = max(PIECE // max(_width(plan), 1), 32)
        return tile, LONG * tile

    def may_have_pieces(self, cut: Cut) -> bool:
        return native.call(has_piece, 0, cut.rows // cut.longest + 2, (cut,)) != DONE

    def reduce(self, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled) -> None:
        launch = self.plan.kept[_launch]
        launch.run(self.launcher, rows, cut, rule, out)
        if pieces.owners is not None:
            launch.run(self.launcher, rows, cut, rule, pieces)


class Gradient(passes.Pooling):
    launcher: Threads

    def __call__(self, block: Block) -> None:
        dy = self.slopes(block)
        dx = block["X@GRAD"]
        roots = ROOTS.get(self.plan.attrs["pooltype"])
        if roots is None:
            return self.route(block, dy, dx)
        rows = max(TILE // max(dx.shape[1], 1), 1)
        tile = scratch(1, rows * dx.shape[1] + SPARE * LANES, dx.dtype)
        choices = scratch(2, max(self.launcher.vectors(dx.shape[1]), 1) * LANES, dx.dtype)
        out = Streamed(dx.reshape(1, -1), tile, choices)
        cut = self.cut(block, rows)
        if self.plan.levels and cut.is_whole:
            self.launcher.run(has_bad_offsets, len(dy), 8, cut)
        self.launcher.run(spread, len(dx), dx.shape[1] * dx.itemsize + 16, block.get("Mask"), cut, roots, dy, out)
