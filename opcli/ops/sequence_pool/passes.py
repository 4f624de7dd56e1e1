"""The passes of pooling, with the kernels that both devices run alike. Each device adds those that read every row."""

from typing import Any

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, cast, load, prefetch, present, rank, store, team
from opcli.kernels.scalars import team_max, team_sum
from opcli.kernels.tables import RowIndex, gather, row_index
from opcli.ops.job import Block, Pass
from opcli.ops.plan import Plan
from opcli.ops.sequence_pool import ROOTS
from opcli.ops.sequence_pool.norms import before_norm, normalize
from opcli.ops.sequence_pool.pieces import merge_pieces
from opcli.ops.sequence_pool.rows import (
    BAD,
    COUNT,
    FIRST,
    LAST,
    NO_PADDING,
    Cut,
    Pooled,
    Rows,
    Rule,
    bounds,
    end_row,
    source,
)

NEAR = 1_000_000  # bytes of a table that gains nothing from prefetching
NOWHERE = 2**62
NOT_POOLED = Pooled(None)


def take_census(s: int, rows: Rows, cut: Cut, carried: Matrix, census: Matrix) -> bool:
    """`carried` is what earlier blocks found of the first sequence. It checks the mask and the ids."""
    count = 0
    first = NOWHERE
    last = -1
    bad = False
    begin, end = bounds(cut, s)
    for r in range(begin + rank(), end, team()):
        row = source(rows, r)
        bad |= row == BAD or (present(rows.mask) and rows.mask[r, 0] >> 1 != 0)
        if row >= 0:
            count += 1
            first = min(first, cut.first + r)
            last = cut.first + r
    count = team_sum(count)
    first = -team_max(-first)
    last = team_max(last)
    if s == 0 and present(carried) and carried[0, COUNT]:
        count += carried[0, COUNT]
        first = carried[0, FIRST]
        last = max(last, carried[0, LAST] + 0)
    if rank() == 0:
        census[s, COUNT] = count
        census[s, FIRST] = first if count else -1
        census[s, LAST] = last
    return bad


def pick(s: int, rows: Rows, cut: Cut, last: bool, pad: float, carried: Matrix, out: Matrix) -> bool:
    """Copy the sequence's first or last row. One that lay in an earlier block is `carried`."""
    if s + 8 < len(out) and not present(rows.ids):
        prefetch(rows.values, end_row(cut, s + 8, last) - cut.first, 0)
    chosen = end_row(cut, s, last)
    row = source(rows, chosen - cut.first) if cut.first <= chosen < cut.first + cut.rows else -1
    for c in range(rank() * LANES, out.shape[1], team() * LANES):
        if row >= 0:
            store(out, s, c, load(rows.values, row, c))
        else:
            store(out, s, c, cast(load(carried, 0, c), out) if present(carried) and chosen >= 0 else cast(pad, out))
    return row == BAD


def route(s: int, rows: Rows, cut: Cut, index: Matrix, last: bool, dy: Matrix, dx: Matrix) -> bool:
    """Each entry's gradient goes to the row that `index` names; without one, to the first or last row."""
    chosen = end_row(cut, s, last)
    begin = cut.offsets[s]
    end = cut.offsets[s + 1]
    bad = False
    for c in range(rank(), dy.shape[1], team()):
        row = index[s, c] if present(index) else chosen
        if row != -1 if chosen < 0 else not begin <= row < end:
            bad = True
        elif cut.first <= row < cut.first + cut.rows:
            bad |= source(rows, row - cut.first) < 0
            dx[row - cut.first, c] = dy[s, c]
    return bad


def _lookup(plan: Plan) -> tuple[int, RowIndex, bool | None]:
    """The last fields of `Rows`."""
    padding = NO_PADDING if plan.attrs["padding_idx"] is None else plan.attrs["padding_idx"]
    size = plan["R"] * plan["D"] * plan.inputs["W"].dtype.itemsize
    return padding, RowIndex(plan["R"]), True if size > NEAR and not plan.grad else None


def _rule(plan: Plan) -> Rule | None:
    """None for FIRST and LAST."""
    pooltype = plan.attrs["pooltype"]
    if pooltype in ("FIRST", "LAST"):
        return None
    return Rule(ROOTS.get(pooltype, -1), plan.attrs["pad_value"], nan_wins=None if plan.compat else True)


class Pooling(Pass[Any]):
    launcher: Launcher
    takes_empty_sequences = True
    carried: Any = None
    lookup: RowIndex | None = None
    """Finds the rows of a table that is not held whole."""

    def rows(self, block: Block) -> Rows:
        if "Ids" not in block:
            return Rows(block.get("X"), block.get("Mask"))
        padding, whole, is_far = self.plan.kept[_lookup]
        if self.job.table_rows and not self.lookup:
            self.lookup = row_index(self.launcher, self.job.table_rows.get("W"), whole.height)
        lookup = self.lookup or whole
        return Rows(block.get("W"), block.get("Mask"), block["Ids"], block.get("Weights"), padding, lookup, is_far)

    def cut(self, block: Block, tile: int = 1, longest: int = NOWHERE) -> Cut:
        rows = len(block.rows)
        has_pieces = longest != NOWHERE and (rows > longest or block.continued or block.unfinished)
        slots = 2 * -(-rows // tile) if has_pieces else 0
        is_whole = rows == self.job.rows and len(block.sequences) == self.job.sequences
        return Cut(block.offsets, block.rows.start, rows, block.get("Census"), tile, longest, slots, is_whole)

    def carry(self, block: Block, results: Any) -> None:
        """Keep the last row of `results` if its sequence goes on."""
        self.carried = gather(self.launcher, results[len(results) - 1 :], results.dtype) if block.unfinished else None

    def slopes(self, block: Block) -> Any:
        """The gradient of the pooled rows, before any norm."""
        dy = block["Out@GRAD"]
        if "Norm" not in block:
            return dy
        out = block["Out"]
        slopes = self.launcher.empty(out.shape, out.dtype)
        self.launcher.run_rows(before_norm, len(out), (out, dy, slopes), out, block["Norm"], dy, slopes)
        return slopes

    def route(self, block: Block, dy: Any, dx: Any) -> None:
        last = self.plan.attrs["pooltype"] == "LAST"
        args = self.rows(block), self.cut(block), block.get("MaxIndex"), last, dy, dx
        self.launcher.run(
            route, len(dy), 64 + dx.nbytes / max(len(dy), 1), *args, team=self.launcher.team_for(dy.shape[1])
        )


class Census(Pooling):
    def __call__(self, block: Block) -> None:
        self.take(block, block["Census"])

    def take(self, block: Block, census: Any) -> None:
        mean = len(block.rows) // len(block.sequences)
        args = self.rows(block), self.cut(block), self.carried, census
        self.launcher.run(take_census, len(census), 16 * mean + 32, *args, team=self.launcher.team_for(mean // 4, 256))
        self.carry(block, census)


class Forward(Pooling):
    counts_rows = False
    """The kernel for sums counts the rows of a short sequence itself, so only pieces need a census."""
    _counter: Census | None = None

    def _census(self, block: Block) -> Any:
        """The rows that count so far, or None if all do. A sequence's last block has its full count."""
        if "Mask" not in block and self.plan.attrs.get("padding_idx") is None:
            return None
        self._counter = self._counter or Census(self.job, self.launcher)
        self._counter.take(block, census := self.launcher.empty((len(block.sequences), 3), np.int64))
        return census

    @staticmethod
    def tiling(plan: Plan) -> tuple[int, int]:
        """The rows of a tile, and of the longest sequence that is not cut."""
        raise NotImplementedError

    def may_have_pieces(self, cut: Cut) -> bool:
        """Whether a sequence of the block may be pooled in pieces."""
        return True

    def reduce(self, rows: Rows, cut: Cut, rule: Rule, out: Pooled, pieces: Pooled) -> None:
        """Pool each short sequence into `out` and each piece into `pieces`, and note each slot's sequence."""
        raise NotImplementedError

    def __call__(self, block: Block) -> None:
        kept = self.plan.kept
        if (rule := kept[_rule]) is None:
            self._pick(block)
        else:
            cut = self.cut(block, *kept[self.tiling])
            out = Pooled(block["Out"], block.get("MaxIndex"))
            has_pieces = cut.slots and self.may_have_pieces(cut)
            if (has_pieces or not self.counts_rows) and rule.roots >= 0:
                cut = cut._replace(census=self._census(block))
            if has_pieces:
                self._in_pieces(block, cut, rule, out)
            else:
                self.reduce(self.rows(block), cut, rule, out, NOT_POOLED)
        if self.plan.attrs["normalize"]:
            self._normalize(block)

    def _normalize(self, block: Block) -> None:
        """What goes on into the next block has been carried over already."""
        out = block["Out"]
        self.launcher.run_rows(normalize, len(out), (out, out), out, block.get("Norm"))

    def _pick(self, block: Block) -> None:
        attrs = self.plan.attrs
        rows = self.rows(block)
        out = block["Out"]
        args = rows, self.cut(block), attrs["pooltype"] == "LAST", attrs["pad_value"], self.carried, out
        self.launcher.run_rows(pick, len(out), (out, rows.values), *args)
        self.carry(block, out)

    def _in_pieces(self, block: Block, cut: Cut, rule: Rule, out: Pooled) -> None:
        launcher = self.launcher
        dtype = self.plan.dtype
        width = out.values.shape[1]
        is_max = rule.roots < 0

        def room(count: int, sums: Any) -> Pooled:
            if is_max:
                return Pooled(launcher.empty((count, width), dtype), launcher.empty((count, width), np.int64))
            return Pooled(launcher.empty((count, width), sums))

        # A GPU sums a piece, which is short, in the job's own type.
        pieces = room(cut.slots, np.float64 if launcher.module == "cpu" else dtype)
        pieces = pieces._replace(owners=launcher.empty((cut.slots,), np.int64))
        before = self.carried or NOT_POOLED
        self.carried = room(1, np.float64) if block.unfinished else NOT_POOLED
        self.reduce(self.rows(block), cut, rule, out, pieces)
        merge_pieces(launcher, cut, rule, pieces, (before, self.carried), out)
