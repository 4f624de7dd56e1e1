"""A job as a loop over blocks: each is read, computed and written, and the three overlap."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opcli.devices.device import Device
from opcli.engine.plan.program import ROW, SEQUENCE, Sweep
from opcli.engine.run import blocks, results, tables
from opcli.engine.run.blocks import Bound
from opcli.engine.run.runner import Runner, Slabs, allocate
from opcli.host import Array
from opcli.host.clock import phase
from opcli.host.threads import Task
from opcli.kernels import Fault
from opcli.kernels.launch import HOST, Threads
from opcli.ops import indices
from opcli.ops.job import Block, counted
from opcli.ops.padding import on_host
from opcli.ops.totals import Loss
from opcli.storage.arrays import ArraySink, ScratchSink
from opcli.storage.moved import write_moved
from opcli.storage.sink import Sink

Progress = Callable[[float], None]


class Part(NamedTuple):
    """Consecutive blocks of a job's last sweep."""

    blocks: range
    sequences: range
    shared: frozenset[int]
    """The sequences that go on in another part."""


@dataclass
class Outcome:
    """What is left of a job, or of a part, when its rows are written. The outcomes of its parts merge into a job's."""

    device: str
    threads: int
    blocks: int = 0
    parts: int = 1
    fetched: int = 0
    """The bytes that came over a network."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The times that the device measured itself."""
    loss: Loss = field(default_factory=Loss)
    finished: dict[str, Slabs] = field(default_factory=dict)
    pieces: dict[int, dict[str, Array]] = field(default_factory=dict)
    """For each shared sequence, its results from this part's rows."""


class Loop:
    def __init__(
        self, bound: Bound, device: Device, folder: Path | None = None, progress: Progress | None = None
    ) -> None:
        """`folder` is for scratch files."""
        self._bound = bound
        self._device = device
        self._folder = folder
        self._progress = progress
        self._reading = self._writing = Task(lambda: None)
        operator = bound.program.operator
        names = operator.loss, *(mean.result for mean in operator.means)
        self._totalled = [name for name in names if name in bound.program.outputs and bound.request.has_loss]

    def run(self, sink: Sink, part: Part | None = None) -> Outcome:
        """Write the results that go by rows or by sequences, but for the sequences that `part` shares."""
        self._outcome = Outcome(self._device.name, self._bound.request.thread_count, seconds=self._device.seconds())
        self._shared = part.shared if part else frozenset()
        sweeps = self._bound.program.sweeps
        for number, sweep in enumerate(sweeps):
            later = {name for each in sweeps[number + 1 :] for name in each.reads}
            kept = {name: self._store(name, sink) for name in sweep.writes if name in later}
            self._sinks = {
                name: [each for each in (sink, kept.get(name)) if each and name in each.layouts]
                for name, slot in sweep.writes.items()
                if slot.tensor.role in (ROW, SEQUENCE)
            }
            if part and sweep is sweeps[-1]:
                cut = islice(blocks.cut(self._bound, sweep), part.blocks.start, part.blocks.stop)
                self._sweep(sweep, cut, sink)
            else:
                self._sweep(sweep, blocks.cut(self._bound, sweep, part and part.sequences), sink)
            sources = {name: store.source(name) for name, store in kept.items()}
            self._bound = self._bound._replace(sources={**self._bound.sources, **sources})
        self._device.launcher.wait()
        self._outcome.fetched = sum(source.fetched() for source in self._bound.sources.values())
        return self._outcome

    def _store(self, name: str, final: Sink) -> ArraySink | ScratchSink:
        """Where a result waits for a later sweep."""
        layouts = {name: results.layout(self._bound.job, self._bound.program.slots[name])}
        if isinstance(final, ArraySink) or layouts[name].nbytes <= self._bound.request.memory // 4:
            return ArraySink(layouts, self._device.launcher if final.on_device else HOST)
        return ScratchSink(layouts, self._folder)

    def _begin(self, call: Callable[[], object]) -> Task:
        return Task(call).start() if self._overlaps else Task(call)

    def _ahead(self, sweep: Sweep, cut: Iterator[Block], sink: Sink) -> Iterator[Block]:
        """Each block, while the next one is read."""
        waiting = deque(islice(cut, 2))
        self._overlaps = len(waiting) > 1 and self._bound.request.thread_count > 1 and not sink.on_device

        def read_next() -> Block | None:
            block = waiting.popleft() if waiting else next(cut, None)
            return None if block is None else blocks.read(self._bound, sweep, block)

        self._reading = Task(read_next)
        while True:
            with phase("read"):
                box = [self._reading.result()]  # so that no name here keeps a block alive
            if box[0] is None:
                return
            self._reading = self._begin(read_next)
            yield box.pop()

    def _write_rows(self, sink: Sink, name: str, start: int, rows: Array) -> None:
        if not self._bound.job.is_scattered(self._bound.program.slots[name]):
            return sink.write(name, start, rows)
        write_moved(Threads(self._outcome.threads), sink, name, self._bound.program.class_axis or 0, start, rows)

    def _make_room(self, sweep: Sweep, block: Block) -> list[str]:
        """Give the block its results' arrays: their final place if a sink has one. Returns those that need writing."""
        unplaced = []
        for name, sinks in self._sinks.items():
            slot = sweep.writes[name]
            span = block.span(slot.tensor.role)
            has_place = len(sinks) == 1 and not self._bound.job.is_scattered(slot)
            if has_place and (place := sinks[0].view(name, span.start, span.stop)) is not None:
                block[name] = place
            elif sinks or self._shared or name in self._totalled:
                block[name] = allocate(HOST, slot, len(span))
                unplaced.append(name)
        return unplaced

    def _sweep(self, sweep: Sweep, cut: Iterator[Block], sink: Sink) -> None:
        device = self._device
        with phase("read"):
            self._tables = tables.load(self._bound, sweep, device.launcher, self._folder)
        with phase("kernel"):
            runner = Runner(self._bound.job, sweep, device.launcher, self._tables)
        zeroed = {name: bool(sweep.writes[name].picks) for name in self._sinks}
        started: deque[Callable[[], None]] = deque()
        self._outcome.blocks = 0
        with ExitStack() as stack:  # neither task may outlive the files that it uses
            stack.callback(lambda: self._writing.settle())
            stack.callback(lambda: self._reading.settle())
            for block in self._ahead(sweep, cut, sink):
                unplaced = self._make_room(sweep, block)
                with self._refusing(sweep, block):
                    started.append(partial(self._end, sweep, block, device.start(runner.run, block, zeroed), unplaced))
                del block
                while len(started) > device.lag:
                    started.popleft()()
            while started:
                started.popleft()()
            with phase("write"):
                self._writing.result()
        self._verify(sweep)
        with phase("kernel"):
            self._outcome.finished |= runner.finish()

    def _verify(self, sweep: Sweep) -> None:
        with phase("read"):
            for name in sweep.reads:
                self._bound.sources[name].verify()

    @contextmanager
    def _refusing(self, sweep: Sweep, block: Block) -> Iterator[None]:
        try:
            with phase("kernel"):
                yield
        except Fault as fault:
            self._reading.settle()
            self._verify(sweep)  # damage is the better explanation
            block.update(self._tables)
            indices.refuse(self._bound.job, partial(blocks.of_indices, self._bound), block, fault.item)

    def _end(self, sweep: Sweep, block: Block, wait: Callable[[], None], unplaced: list[str]) -> None:
        job = self._bound.job
        program = self._bound.program
        outcome = self._outcome
        with self._refusing(sweep, block):
            wait()
        if totalled := {name: block[name] for name in self._totalled if isinstance(block.get(name), np.ndarray)}:
            labels = on_host(job, block.holding({name: block[name] for name in program.indices if name in block}))
            outcome.loss += Loss(rows=int(np.count_nonzero(counted(labels))))
            outcome.loss += Loss.of(program.operator, totalled, block.rows.start, job.lead)
        by_sequence = [name for name in unplaced if sweep.writes[name].tensor.role is SEQUENCE]
        shared = [number for number in self._shared if number in block.sequences]
        for number in shared:
            outcome.pieces[number] = {name: block[name][number - block.sequences.start].copy() for name in by_sequence}
        # A sequence that goes on is written with the block that ends it, and a shared one when the parts are merged.
        own = slice(1 if block.sequences[:1] and block.sequences[0] in shared else 0, -1 if block.unfinished else None)
        writes = [
            partial(sink.write, name, block.sequences.start + own.start, block[name][own])
            if name in by_sequence
            else partial(self._write_rows, sink, name, block.rows.start, block[name])
            for name in unplaced
            for sink in self._sinks[name]
        ]
        with phase("write"):
            self._writing.result()
            self._writing = self._begin(partial(_call_each, writes)) if writes else Task(lambda: None)
        outcome.blocks += 1
        if self._progress:
            self._progress((program.sweeps.index(sweep) + block.rows.stop / max(job.rows, 1)) / len(program.sweeps))


def _call_each(calls: list[partial[None]]) -> None:
    while calls:
        calls.pop()()  # which lets go of its rows


def run_job(
    bound: Bound, device: Device, sink: Sink, folder: Path | None = None, progress: Progress | None = None
) -> Outcome:
    """The whole job, into `sink`."""
    outcome = Loop(bound, device, folder, progress).run(sink)
    with phase("write"):
        results.write_rest(bound.program, bound.job, bound.lod, outcome.finished, sink)
    device.launcher.wait()
    return outcome
