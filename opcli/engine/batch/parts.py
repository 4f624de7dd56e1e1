"""One job in parts that workers share.

Each worker writes its rows straight into the unfinished output, and its tables' gradients into a staging file. The
client then merges the sequences that cross a cut, and adds the gradients up a slab at a time.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, cycle, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opcli.devices import open_device
from opcli.engine.batch.item import digest
from opcli.engine.plan.program import SEQUENCE
from opcli.engine.prepare import Prepared
from opcli.engine.run import blocks, results
from opcli.engine.run.blocks import Bound
from opcli.engine.run.loop import Loop, Outcome, Part, Progress
from opcli.engine.run.runner import Slabs
from opcli.errors import InputError
from opcli.host.clock import phase
from opcli.ops.tensors import Role
from opcli.storage.atomic import Unfinished, unfinished
from opcli.storage.output import check_room
from opcli.storage.sink import CHECKSUM, Layout, RawSink, Sink, read_at
from opcli.storage.source import WINDOW

PARTS_EACH = 4  # for each worker, so that a slow one holds little up


class Places(NamedTuple):
    """Where in a shared file a worker writes."""

    path: Path
    layouts: Mapping[str, Layout]
    offsets: Mapping[str, int]


class PartOrder(NamedTuple):
    part: Part
    digest: str
    rows: Places | None
    tables: Places | None


def divide(bound: Bound, count: int) -> list[Part]:
    """Up to `count` parts of about as many blocks. A sequence is cut only if every node can merge its pieces."""
    program = bound.program
    per_sequence = {name for name, slot in program.slots.items() if slot.tensor.role is SEQUENCE}
    pooling = [node for node in program.nodes if node.reads and per_sequence.intersection(node.writes)]
    can_merge = len(program.sweeps) == 1 and all(node.merge for node in pooling)
    cut = list(blocks.cut(bound, program.sweeps[-1]))
    parts: list[Part] = []
    start = 0
    for stop, last in enumerate(cut, 1):
        if stop * count >= (len(parts) + 1) * len(cut) and (can_merge or not last.unfinished):
            first = cut[start]
            sequences = range(first.sequences.start, last.sequences.stop)
            shared = frozenset(
                sequences[end] for end, is_cut in ((0, first.continued), (-1, last.unfinished)) if is_cut
            )
            parts.append(Part(range(start, stop), sequences, shared))
            start = stop
    return parts


def _table_gradients(bound: Bound) -> dict[str, Layout]:
    outputs = bound.program.outputs
    tables = (name for name, slot in outputs.items() if slot.tensor.role in (Role.TABLE, Role.TILED))
    return {name: results.held_layout(bound.job, name)._replace(zeroed=True) for name in tables}


@contextlib.contextmanager
def _shared_sink(places: Places | None) -> Iterator[Sink]:
    if places is None:
        yield Sink({})
        return
    with open(places.path, "r+b", buffering=0) as file:
        yield RawSink(places.layouts, Unfinished(places.path, file.fileno()), places.offsets)


def run_part(prepared: Prepared, order: PartOrder, folder: Path | None, progress: Progress) -> tuple[Outcome, int]:
    """A part's outcome without its tables' gradients, and the checksum of the rows that it wrote."""
    bound = prepared.bound
    if digest(prepared) != order.digest:
        raise InputError("a worker sees other files than the client does, or one has changed. Run again")
    device = open_device(bound.request.device, bound.request.thread_count)
    with device, _shared_sink(order.rows) as rows, _shared_sink(order.tables) as tables:
        outcome = Loop(bound, device, folder, progress).run(rows, order.part)
        for name in _table_gradients(bound):
            slabs = outcome.finished.pop(name)
            for first, sums in slabs if order.tables else ():
                tables.write(name, first, np.asarray(sums))
    for version in prepared.inputs.files:
        version.check()
    return outcome, rows.totals[CHECKSUM]


def _staged(staging: Unfinished, gradients: Mapping[str, Layout], count: int) -> list[Places]:
    """A place for the gradients of each of `count` parts."""
    check_room(staging.path.with_name("the parts' gradients"), gradients, copies=count + 1)
    starts = accumulate((layout.nbytes for layout in cycle(gradients.values())), initial=0)
    staged = [Places(staging.path, gradients, {name: next(starts) for name in gradients}) for _ in range(count)]
    os.ftruncate(staging.fd, next(starts))
    return staged


def _added_up(fd: int, name: str, staged: list[Places]) -> Slabs:
    layout = staged[0].layouts[name]
    step = max(WINDOW // 2 // max(layout.row_bytes, 1), 1)
    for first in range(0, layout.rows, step):
        shape = min(step, layout.rows - first), layout.width
        total = np.zeros(shape)
        with np.errstate(all="ignore"):
            for places in staged:
                total += read_at(fd, places.offsets[name] + first * layout.row_bytes, shape, layout.dtype)
            total = total.astype(layout.dtype)
        yield first, total


def _merge(bound: Bound, outcomes: list[Outcome], sink: Sink) -> Outcome:
    merged = Outcome(outcomes[0].device, outcomes[0].threads, parts=len(outcomes), finished=outcomes[0].finished)
    for outcome in outcomes:
        merged.blocks += outcome.blocks
        merged.loss += outcome.loss
        merged.fetched += outcome.fetched
    for number in sorted({number for outcome in outcomes for number in outcome.pieces}):
        pieces = [outcome.pieces[number] for outcome in outcomes if number in outcome.pieces]
        for node in bound.program.nodes:
            own = [{name: piece[name] for name in node.writes if name in piece} for piece in pieces]
            for name, row in node.merge(bound.program, own).items() if node.merge and own[0] else ():
                if name in sink.layouts:
                    sink.write(name, number, row[None])
    return merged


def share(
    workers: int, run_parts: Callable[[list[PartOrder]], list[tuple[Outcome, int]]], prepared: Prepared, sink: Sink
) -> Outcome:
    """Compute a job on workers. `run_parts` gives what `run_part` does for each order."""
    bound = prepared.bound
    files_digest = digest(prepared)
    gradients = _table_gradients(bound)
    parts = divide(bound, workers if gradients else PARTS_EACH * workers)  # each part has gradients of its own
    rows = Places(sink.file.path, sink.layouts, sink.offsets) if isinstance(sink, RawSink) else None
    with unfinished(rows.path.parent) if rows and gradients else contextlib.nullcontext() as staging:
        staged = _staged(staging, gradients, len(parts)) if staging else []
        with phase("kernel"):
            answers = run_parts([PartOrder(part, files_digest, rows, own) for part, own in zip_longest(parts, staged)])
        sink.totals[CHECKSUM] = sum(checksum for _, checksum in answers) % 2**63
        outcome = _merge(bound, [outcome for outcome, _ in answers], sink)
        if staging:
            outcome.finished |= {name: _added_up(staging.fd, name, staged) for name in gradients}
        results.write_rest(bound.program, bound.job, bound.lod, outcome.finished, sink)
    return outcome
