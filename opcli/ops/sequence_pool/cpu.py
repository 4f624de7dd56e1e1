"""sequence-pool on the CPU.

Threads share the rows, not the sequences. A sequence that is long, or that crosses the edge of the block,
is cut into pieces whose size depends on the width alone. The pieces are pooled like sequences and then
merged in order, after what earlier blocks carried over.
"""

import numpy as np

from opcli.host import Array
from opcli.kernels.launch import Scratch, Threads
from opcli.kernels.simd import LANES
from opcli.ops.job import Block, Pass
from opcli.ops.sequence_pool import POWERS
from opcli.ops.sequence_pool.cpu_kernels import add, add_narrow, maximum, pick, place, route, spread
from opcli.ops.sequence_pool.pieces import Pieces, cut_into_pieces

PIECE = 1 << 17  # entries
LONG = 8  # pieces
TILE = 4096  # entries


def cuts_by_rows(cpu: Threads, block: Block, row_bytes: int) -> list[int]:
    """Ranges of sequences with about equal rows, and none with too many empty sequences."""
    rows = [block.rows.start + row for row in cpu.cuts(len(block.rows), row_bytes + 16)[1:-1]]
    even = cpu.cuts(len(block.sequences), row_bytes + 16)
    return sorted({*np.searchsorted(block.offsets[:-1], rows).tolist(), *even}) if rows else even


class Forward(Pass[Threads]):
    carried: Array
    carried_index: Array

    def __call__(self, block: Block) -> None:
        x, pooltype = block["X"], self.job.attrs["pooltype"]
        if x.shape[1] == 0:
            return
        if pooltype in ("FIRST", "LAST"):
            return self._pick(block, pooltype == "LAST")
        piece = max(PIECE // x.shape[1], 32)
        cuts = cuts_by_rows(self.on, block, x.shape[1] * x.itemsize)
        (self._maximum if pooltype == "MAX" else self._add)(
            block, cuts, piece, cut_into_pieces(block, LONG * piece, piece)
        )

    def _pick(self, block: Block, last: bool) -> None:
        out = block["Out"]
        args = block["X"], block.rows.start, block.offsets, last, self.job.attrs["pad_value"], out
        self.on.run(pick, len(out), 64 + 2 * out[:1].nbytes, *args)
        if block.continued and not last:
            out[0] = self.carried
        self.carried = out[-1:].copy()

    def _add(self, block: Block, cuts: list[int], piece: int, pieces: Pieces | None) -> None:
        x, offsets, out, attrs = block["X"], block.offsets, block["Out"], self.job.attrs
        power, sums = POWERS[attrs["pooltype"]], Scratch((1, x.shape[1] + 2 * LANES), np.float64)
        kernel, flat = (add, ()) if x.shape[1] > LANES else (add_narrow, (x.reshape(1, -1),))
        args = offsets[:-1], offsets[1:], LONG * piece, power, attrs["pad_value"], sums, out
        self.on.run_between(kernel, cuts, x, block.rows.start, *args, *flat)
        if pieces is None:
            return
        partial = np.empty((len(pieces.begins), x.shape[1]))
        args = pieces.begins, pieces.ends, piece, 0.0, 0.0, sums, partial
        self.on.run(kernel, len(partial), x[:piece].nbytes, x, block.rows.start, *args, *flat)
        for s, mine in pieces.each():
            self.carried = partial[mine].sum(0) + (self.carried if s == 0 and block.continued else 0)
            out[s] = self.carried / float(offsets[s + 1] - offsets[s]) ** power

    def _maximum(self, block: Block, cuts: list[int], piece: int, pieces: Pieces | None) -> None:
        x, offsets, out, job = block["X"], block.offsets, block["Out"], self.job
        width, nan_wins = x.shape[1], not job.compat
        index = block.tensors.get("MaxIndex", np.empty((0, width), job.dtypes["MaxIndex"]))
        # With a vector to spare, the scratch rows need no masked store.
        common = job.attrs["pad_value"], Scratch((1, width + LANES), x.dtype), Scratch((1, width + LANES), np.int32)
        args = offsets[:-1], offsets[1:], LONG * piece, nan_wins, np.empty(0, bool), *common, out, index
        self.on.run_between(maximum, cuts, x, block.rows.start, *args)
        if pieces is None:
            return
        shape = len(pieces.begins), width
        all_values, all_rows = np.empty(shape, x.dtype), np.empty(shape, index.dtype)
        heads = np.isin(pieces.begins, offsets[pieces.sequences])
        args = pieces.begins, pieces.ends, piece, nan_wins, heads, *common, all_values, all_rows
        self.on.run(maximum, len(heads), x[:piece].nbytes, x, block.rows.start, *args)
        for s, mine in pieces.each():
            values, rows = all_values[mine], all_rows[mine]
            if s == 0 and block.continued:
                values, rows = np.vstack([self.carried, values]), np.vstack([self.carried_index, rows])
            winner = values.argmax(0), np.arange(width)  # argmax takes the first NaN, or the first of a tie
            out[s] = self.carried = values[winner]
            index[s : s + 1] = self.carried_index = rows[winner]


class Gradient(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        dx, pooltype = block["X@GRAD"], self.job.attrs["pooltype"]
        common, row_bytes = (block["Out@GRAD"], block.rows.start, block.offsets), dx.shape[1] * dx.itemsize
        if pooltype in POWERS:
            rows = max(TILE // max(dx.shape[1], 1), 1)
            tile = Scratch((1, rows * dx.shape[1] + LANES), dx.dtype)
            self.on.run(spread, len(dx), row_bytes + 16, *common, POWERS[pooltype], rows, tile, dx.reshape(1, -1))
        elif pooltype == "MAX":
            self.on.run_between(route, cuts_by_rows(self.on, block, row_bytes), *common, block["MaxIndex"], dx)
        else:
            self.on.run_between(place, cuts_by_rows(self.on, block, row_bytes), *common, pooltype == "LAST", dx)
