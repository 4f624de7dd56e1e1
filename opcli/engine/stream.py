"""Runs a job in blocks: each is read, computed and written, and the three overlap."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from opcli.devices import Device
from opcli.engine import blocks, outputs, padding, tables
from opcli.engine.blocks import Bound
from opcli.engine.ranges import refuse
from opcli.engine.totals import Loss
from opcli.host import Array, buffers
from opcli.host.clock import phase
from opcli.host.threads import Errand
from opcli.kernels import Fault
from opcli.kernels.launch import HOST
from opcli.ops.declare import Kind, Role
from opcli.ops.job import Block, counted
from opcli.ops.plan import Step
from opcli.storage.arrays import ArraySink
from opcli.storage.output import check_room
from opcli.storage.raw import LocalBytes, Raw
from opcli.storage.sink import RawSink, Sink
from opcli.storage.source import ArraySource, Source
from opcli.storage.versions import Version

T = TypeVar("T")
Progress = Callable[[float], None]


class Stream:
    def __init__(
        self, bound: Bound, device: Device, folder: Path | None = None, progress: Progress | None = None
    ) -> None:
        """`folder` is for scratch files."""
        self.bound, self.job, self.device, self.folder, self.progress = bound, bound.job, device, folder, progress
        self.blocks = 0
        self._reading = self._writing = Errand(lambda: None)

    def run(self, sink: Sink, totals: bool = False) -> Loss:
        """With `totals`, a loss is added up."""
        *preludes, main = self.job.plan.steps
        for step in preludes:
            self.bound = self.bound._replace(sources={**self.bound.sources, **self._prelude(step, sink)})
        self.blocks, self._loss = 0, Loss() if totals else None
        self._step(main, sink)
        with phase("write"):
            for name, level in outputs.inherited(self.job, self.bound.lod).items():
                for start, offsets in level.windows() if name in sink.layouts else ():
                    sink.write(name, start + bool(start), offsets[bool(start) :, None].copy())
        self.device.launcher.wait()
        return self._loss or Loss()

    def _prelude(self, step: Step, final: Sink) -> dict[str, Source]:
        """Keep the last output of `step`: in memory if it is small, else in a scratch file."""
        name, self._loss = list(step.writes)[-1], None
        layout = outputs.layout(self.job, name, step.writes[name])
        if isinstance(final, ArraySink) or layout.nbytes <= self.bound.request.memory // 4:
            self._step(step, sink := ArraySink({name: layout}, self.device.launcher if final.on_device else HOST))
            return {name: ArraySource(name, sink.arrays()[name])}
        check_room(path := Path(self.folder or tempfile.gettempdir(), "scratch"), {name: layout})
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.truncate(layout.nbytes)
            self._step(step, RawSink({name: layout}, file.fileno(), {name: 0}))
            return {name: Raw(name, layout.shape, layout.dtype, LocalBytes(Version(path, os.dup(file.fileno()))), 0)}

    def _ahead(self, step: Step, sink: Sink) -> Iterator[Block]:
        """Each block, while the next one is read."""
        bound = self.bound
        cut = blocks.cut(bound, step, bound.request.memory, self.job.plan.scratch)
        waiting = deque(islice(cut, 2))
        self._overlaps = len(waiting) > 1 and bound.request.thread_count > 1 and not sink.on_device

        def read_next() -> Block | None:
            block = waiting.popleft() if waiting else next(cut, None)
            return None if block is None else blocks.read(bound, step, block)

        self._reading = Errand(read_next)
        while True:
            with phase("read"):
                box = [self._reading.result()]
            if box[0] is None:
                return
            self._reading = self._begin(read_next)
            yield box.pop()

    def _begin(self, call: Callable[[], object]) -> Errand:
        return Errand(call).start() if self._overlaps else Errand(call)

    def _step(self, step: Step, sink: Sink) -> None:
        job, device = self.job, self.device
        sliced = {name: slot for name, slot in step.writes.items() if slot.tensor.role in (Role.ROW, Role.SEQUENCE)}
        zeroed = {name: bool(slot.picks) for name, slot in sliced.items()}
        with phase("read"):
            held = tables.load(self.bound, step, device.launcher, self.folder)
        with phase("kernel"):
            kernels = outputs.open_pass(job, step, device.launcher)
        started: deque[Callable[[], None]] = deque()
        with ExitStack() as stack:  # neither errand may outlive the files that it uses
            stack.callback(lambda: self._writing.settle())
            stack.callback(lambda: self._reading.settle())
            for block in self._ahead(step, sink):
                block.update(held)
                loose: dict[str, Role] = {}
                for name, slot in sliced.items():
                    span = block.span(slot.tensor.role)
                    block[name] = sink.view(name, span.start, span.stop) if name in sink.layouts else None
                    if block[name] is None:
                        block[name] = (buffers.zeros if slot.picks else buffers.empty)(
                            (len(span), slot.width), slot.dtype
                        )
                        loose |= {name: slot.tensor.role} if name in sink.layouts else {}
                wait = self._guarded(step, block, partial(device.start, kernels, block, zeroed))
                started.append(partial(self._settle, step, block, wait, loose, sink))
                del block, wait
                while len(started) > device.lag:
                    started.popleft()()
            while started:
                started.popleft()()
            with phase("write"):
                self._writing.result()
        self._verify(step)
        with phase("kernel"):
            finished = kernels.finish()
        if step is job.plan.steps[-1]:
            with phase("write"):
                outputs.write_rest(job, finished, held, sink)

    def _verify(self, step: Step) -> None:
        with phase("read"):
            for name in step.reads:
                self.bound.sources[name].verify()

    def _guarded(self, step: Step, block: Block, call: Callable[[], T]) -> T:
        try:
            with phase("kernel"):
                return call()
        except Fault as fault:
            self._reading.settle()
            self._verify(step)  # damage is the better explanation
            refuse(self.job, block.holding({name: block[name] for name in step.reads}), fault.item)

    def _settle(self, step: Step, block: Block, wait: Callable[[], None], loose: dict[str, Role], sink: Sink) -> None:
        self._guarded(step, block, wait)
        if self._loss is not None:
            self._loss += self._loss_of(step, block)
        # A sequence that goes on is written with the block that ends it.
        ends = {name: -1 if role is Role.SEQUENCE and block.unfinished else None for name, role in loose.items()}
        writes = [(name, block.span(role).start, block[name][: ends[name]]) for name, role in loose.items()]
        with phase("write"):
            self._writing.result()
            self._writing = self._begin(partial(_write, sink, writes)) if writes else Errand(lambda: None)
        self.blocks += 1
        if self.progress:
            steps = self.job.plan.steps
            self.progress((steps.index(step) + block.rows.stop / max(self.job.rows, 1)) / len(steps))

    def _loss_of(self, step: Step, block: Block) -> Loss:
        indices = {
            name: block[name]
            for name, slot in step.reads.items()
            if slot.tensor.kind is not Kind.FLOAT and slot.tensor.role is Role.ROW
        }
        rows = int(np.count_nonzero(counted(padding.on_host(self.job, block.holding(indices)))))
        return Loss.of(block[self.job.plan.operator.loss], rows, block.rows.start, self.job.lead)


def _write(sink: Sink, writes: list[tuple[str, int, Array]]) -> None:
    while writes:
        sink.write(*writes.pop())
