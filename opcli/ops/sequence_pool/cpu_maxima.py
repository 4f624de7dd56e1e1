"""The CPU's loop for MAX. A strip of columns goes through a sequence in registers."""

import math

import numpy as np

from opcli.kernels import LANES
from opcli.kernels.primitives import cast, hidden, load_strip, present, store_strip, where
from opcli.ops.sequence_pool.cpu_items import fetch, lie_outside, results_of, rows_ahead, rows_of
from opcli.ops.sequence_pool.rows import BAD, Cut, Pooled, Rows, Rule, end_row, misses_rows, source


def maximum(start: int, stop: int, rows: Rows, cut: Cut, rule: Rule, out: Pooled) -> int:
    if misses_rows(cut):
        return 0
    x = rows.values
    is_plain = not (present(rows.ids) or present(rows.mask))
    first, last = results_of(start, stop, cut, out)
    together = max(last - first, 1) if x.shape[1] <= LANES else 1
    for group in range(first, last, together):
        for c in range(0, max(x.shape[1], 1), LANES):
            for i in range(group, group + together):
                begin, end = rows_of(i, cut, out)
                if lie_outside(begin, end, cut):
                    return i
                if end - begin > cut.longest or (present(out.owners) and end == begin):
                    continue
                head = end_row(cut, out.owners[i] if present(out.owners) else i, False) - cut.first
                head_row = source(rows, head) if begin <= head < end else -1
                best = load_strip(x, head_row, c) if head_row >= 0 else cast(-math.inf, x)
                place = cast(cast(head - begin if head_row >= 0 else -1, cut.offsets), np.int32)
                ahead = rows_ahead(rows, end)
                r = begin
                while r < end:
                    fetch(rows, r, ahead, c)
                    row = source(rows, r)
                    if is_plain or row >= 0:
                        value = load_strip(x, row, c)
                        better = ~(value <= best) & (best == best) if present(rule.nan_wins) else value > best
                        best, place = where(better, value, best), where(better, r - begin, place)
                    elif row == BAD:
                        return i
                    r = hidden(r + 1)
                is_empty = head_row < 0 and not present(out.owners)
                store_strip(out.values, i, c, cast(rule.pad, x) if is_empty else best, last)
                if present(out.chosen):
                    chosen = where(place < 0, -1, cast(place, out.chosen) + (cut.first + begin))
                    store_strip(out.chosen, i, c, chosen, last)
    return -1
