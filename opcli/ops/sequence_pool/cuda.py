"""sequence-pool on the GPU.

No thread walks more than LONGEST rows. A longer sequence is cut into pieces, and their results are pooled again by
the same kernel until one row is left. What an earlier block carried over joins them as one more piece. The pieces'
sums are float64 on purpose: they are few, and a sequence may go on for any number of blocks.
"""

from typing import Any

import numpy as np

from opcli.kernels.gpu import SIMULATED
from opcli.kernels.gpu.launch import Streams
from opcli.ops.job import Block, Pass
from opcli.ops.sequence_pool import POWERS
from opcli.ops.sequence_pool.cuda_kernels import SPREAD_ROWS, add, copy_rows, deliver, maximum, pick, route, spread
from opcli.ops.sequence_pool.pieces import Pieces, cut_into_pieces, subdivide

PIECE, LONGEST = (3, 6) if SIMULATED else (64, 256)


class Forward(Pass[Streams]):
    """A result is a list: the sums alone, or the maxima and their rows."""

    def prepare(self) -> None:
        job = self.job
        self.pooltype, self.width = job.attrs["pooltype"], int(np.prod(job.shapes["X"][1:]))
        self.types = {"MAX": [job.dtype, job.dtypes["MaxIndex"]], "FIRST": [job.dtype]}.get(self.pooltype, [np.float64])
        self.carried = [self.on.empty((1, self.width), dtype) for dtype in self.types]
        self.roots = int(2 * POWERS.get(self.pooltype, 0))

    def _copy(self, sources: list[Any], outs: list[Any], targets: Any = None) -> None:
        for source, out in zip(sources, outs, strict=True):
            if len(out):
                self.on.run(
                    copy_rows, source.size, source, self.on.nothing(np.int64, 1) if targets is None else targets, out
                )

    def _pool(
        self, rows: list[Any], first: int, bounds: tuple[Any, Any], outs: list[Any], roots: int = 0, heads: Any = None
    ) -> None:
        gpu, threads = self.on, len(bounds[0]) * self.width
        pad = rows[0].dtype.type(self.job.attrs["pad_value"])
        if self.pooltype != "MAX":
            return gpu.run(add, threads, rows[0], first, *bounds, LONGEST, roots, pad, outs[0])
        origins = rows[1] if len(rows) > 1 else gpu.nothing(self.types[1])
        heads = gpu.nothing(bool, 1) if heads is None else heads
        gpu.run(maximum, threads, rows[0], origins, first, *bounds, LONGEST, not self.job.compat, heads, pad, *outs)

    def _merge(self, block: Block, pieces: Pieces) -> list[Any]:
        """One row for each sequence that was cut."""
        gpu, rows, first, lead, level = self.on, [block["X"]], block.rows.start, int(block.continued), 0
        heads = gpu.send("heads", np.isin(pieces.begins, block.offsets[pieces.sequences])) if self.job.compat else None
        while True:
            shape = lead + len(pieces.begins), self.width
            partial = [gpu.scratch(f"partial {level} {k}", shape, dtype) for k, dtype in enumerate(self.types)]
            bounds = gpu.send(f"begins {level}", pieces.begins), gpu.send(f"ends {level}", pieces.ends)
            self._pool(rows, first, bounds, [each[lead:] for each in partial], heads=heads)
            if lead:
                self._copy(self.carried, partial)
            if shape[0] == len(pieces.sequences):
                return partial
            groups = np.append(0, pieces.groups[1:] + lead)
            pieces = subdivide(pieces.sequences, groups[:-1], groups[1:], PIECE)
            rows, first, lead, heads, level = partial, 0, 0, None, level + 1

    def __call__(self, block: Block) -> None:
        gpu, x, out, offsets = self.on, block["X"], block["Out"], self.on.send("offsets", block.offsets)
        if self.width == 0:
            return
        if self.pooltype in ("FIRST", "LAST"):
            pad = self.job.dtype.type(self.job.attrs["pad_value"])
            gpu.run(pick, out.size, x, block.rows.start, offsets, self.pooltype == "LAST", pad, out)
            if self.pooltype == "FIRST" and block.continued:
                self._copy(self.carried, [out])
            elif self.pooltype == "FIRST" and block.unfinished:
                self._copy([out[len(out) - 1 :]], self.carried)
            return
        outs = [out, block.tensors.get("MaxIndex", gpu.nothing(self.types[1]))] if self.pooltype == "MAX" else [out]
        self._pool([x], block.rows.start, (offsets[: len(out)], offsets[1:]), outs, self.roots)
        if pieces := cut_into_pieces(block, LONGEST, PIECE):
            merged, sequences = self._merge(block, pieces), gpu.send("sequences", pieces.sequences)
            if self.pooltype == "MAX":
                self._copy(merged, outs, sequences)
            else:
                gpu.run(deliver, merged[0].size, merged[0], sequences, offsets, self.roots, out)
            if block.unfinished:
                self._copy([each[len(each) - 1 :] for each in merged], self.carried)


class Gradient(Pass[Streams]):
    def __call__(self, block: Block) -> None:
        gpu, dy, dx, pooltype = self.on, block["Out@GRAD"], block["X@GRAD"], self.job.attrs["pooltype"]
        common = dy, block.rows.start, gpu.send("offsets", block.offsets)
        if pooltype in POWERS:
            gpu.run(spread, -(-len(dx) // SPREAD_ROWS) * dx.shape[1], *common, int(2 * POWERS[pooltype]), dx)
        else:
            index = block.tensors.get("MaxIndex", gpu.nothing(np.int32))
            gpu.run(route, dy.size, *common, index, pooltype == "LAST", dx, gpu.fault)
