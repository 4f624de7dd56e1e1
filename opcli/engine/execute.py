"""Runs a plan: each block is read, computed and written, and the three overlap."""

import contextlib
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from opcli.devices import Device
from opcli.engine import blocks, tables
from opcli.engine.inputs import Input
from opcli.engine.overlap import Background, ahead
from opcli.engine.plan import Plan
from opcli.engine.ranges import refuse
from opcli.host import Array, buffers
from opcli.kernels import Fault
from opcli.ops.declare import Role
from opcli.ops.job import Block
from opcli.storage.arrays import ArraySink
from opcli.storage.output import check_room
from opcli.storage.raw import LocalBytes, Raw
from opcli.storage.sink import RawSink, Sink

Progress = Callable[[float], None]


class Execution:
    def __init__(self, plan: Plan, device: Device, sink: Sink, progress: Progress | None = None) -> None:
        self.plan, self.device, self.sink, self.clock = plan, device, sink, device.clock
        self.progress = progress or (lambda done: None)
        self.sliced = [tensor for tensor in plan.outputs if tensor.role in (Role.ROW, Role.SEQUENCE)]
        self.layouts = {tensor.name: plan.layout(tensor) for tensor in self.sliced}
        self.folder: Path | None = None
        """For scratch files."""
        self.loss = ""
        """An output to add up."""
        self.loss_sum, self.blocks = 0.0, 0

    def run(self) -> None:
        plan, device, clock = self.plan, self.device, self.clock
        if plan.job.recomputed:
            self._recompute(plan.job.recomputed)
        with clock.phase("read"):
            self.tables = tables.load(plan)
        with clock.phase("kernel"):
            self.held = {name: device.hold(table) for name, table in self.tables.items()}
            self.kernels = device.kernels(plan.job)
        self._stream()
        with clock.phase("read"):
            for given in plan.read(Role.ROW, Role.SEQUENCE).values():
                given.source.verify()
        with clock.phase("kernel"):
            sums = device.finish(self.kernels)
        with clock.phase("write"):
            self._write_rest(sums)

    def _recompute(self, name: str) -> None:
        """A forward pass keeps the stored result `name`: in memory if it is small, else in a scratch file."""
        forward = self.plan.forward_for(name)
        tensor = next(tensor for tensor in forward.outputs if tensor.name == name)
        layout = forward.layout(tensor)
        with contextlib.ExitStack() as stack:
            if isinstance(self.sink, ArraySink) or layout.nbytes <= self.plan.request.memory // 4:
                sink: Sink = (type(self.sink) if isinstance(self.sink, ArraySink) else ArraySink)({name: layout})
            else:
                check_room(Path(self.folder or tempfile.gettempdir(), "scratch"), {name: layout})
                fd = stack.enter_context(tempfile.TemporaryFile(dir=self.folder)).fileno()
                os.ftruncate(fd, layout.nbytes)
                sink = RawSink({name: layout}, fd, {name: 0})
            report = self.progress
            Execution(forward, self.device, sink, lambda done: report(done / 2)).run()
            self.progress = lambda done: report(0.5 + done / 2)
            source = (
                sink.source(name)
                if isinstance(sink, ArraySink)
                else Raw(name, layout.shape, layout.dtype, LocalBytes(fd), 0)
            )
        self.plan = replace(
            self.plan, inputs=self.plan.inputs | {name: Input(tensor, source, layout.shape, layout.dtype)}
        )

    def _read(self, block: Block) -> Block:
        for name, given in self.plan.read(Role.ROW, Role.SEQUENCE).items():
            span = blocks.span(block, given.tensor.role)
            block.tensors[name], block.starts[name] = given.resident(span), span.start
        return block

    def _stream(self) -> None:
        cut = blocks.cut(self.plan)
        with self.clock.phase("read"):
            first = list(islice(cut, 2))
        overlap = len(first) > 1 and self.plan.request.thread_count > 1 and not self.sink.on_device
        zeroed = {name: layout.zeroed for name, layout in self.layouts.items()}
        started: deque[tuple[Block, list[str], Callable[[], None]]] = deque()
        with Background(overlap) as reader, Background(overlap) as self.writer:
            for block in self._timed(ahead(map(self._read, chain(_drain(first), cut)), reader)):
                with self.clock.phase("kernel"):
                    loose = self._add_outputs(block)
                    block.tensors |= self.held
                    started.append((block, loose, self.device.start(self.kernels, block, zeroed)))
                del block
                while len(started) > self.device.lag:
                    self._settle(*started.popleft())
            while started:
                self._settle(*started.popleft())
            with self.clock.phase("write"):
                self.writer.result()

    def _timed(self, items: Iterator[Block]) -> Iterator[Block]:
        while True:
            with self.clock.phase("read"):
                box = list(islice(items, 1))
            if not box:
                return
            yield box.pop()

    def _add_outputs(self, block: Block) -> list[str]:
        """Give each output its place. Returns those that must be written afterwards."""
        loose = []
        for tensor in self.sliced:
            name, span, layout = tensor.name, blocks.span(block, tensor.role), self.layouts[tensor.name]
            block.tensors[name] = self.sink.view(name, span.start, span.stop) if name in self.sink.layouts else None
            block.starts[name] = span.start
            if block[name] is None:
                block.tensors[name] = buffers.for_output((len(span), layout.width), layout.dtype, layout.zeroed)
                loose += [name] if name in self.sink.layouts else []
        return loose

    def _settle(self, block: Block, loose: list[str], wait: Callable[[], None]) -> None:
        try:
            with self.clock.phase("kernel"):
                wait()
        except Fault as fault:
            tensors = {name: self.device.fetch(block[name]) for name in self.plan.inputs if name in block}
            refuse(self.plan, replace(block, tensors=tensors), fault.item)
        if self.loss:
            with np.errstate(all="ignore"):
                self.loss_sum += float(block[self.loss].sum(dtype=np.float64))
        writes = []
        for tensor in self.sliced:
            if tensor.name in loose:
                unfinished = tensor.role is Role.SEQUENCE and block.unfinished
                writes.append(
                    (tensor.name, block.starts[tensor.name], block[tensor.name][: -1 if unfinished else None])
                )
        with self.clock.phase("write"):
            self.writer.result()
            if writes:
                self.writer.start(partial(self._write, writes))
        self.blocks += 1
        self.progress(block.rows.stop / max(self.plan.rows, 1))

    def _write(self, writes: list[tuple[str, int, Array]]) -> None:
        while writes:
            self.sink.write(*writes.pop())

    def _write_rest(self, sums: dict[str, Any]) -> None:
        plan, sink = self.plan, self.sink
        for tensor in plan.outputs:
            if tensor.name not in sink.layouts:
                continue
            if tensor.name in plan.job.constants:
                sink.write(tensor.name, 0, plan.job.constants[tensor.name].reshape(-1, sink.layouts[tensor.name].width))
            elif tensor.role is Role.TABLE:
                tables.write_gradient(plan, tensor, sums[tensor.name], sink, self.device)
            for name, level in plan.levels(tensor).items():
                for start, offsets in level.windows() if name in sink.layouts else ():
                    sink.write(name, start + bool(start), offsets[bool(start) :, None])


def _drain(items: list[Block]) -> Iterator[Block]:
    """The items, without keeping those that are done alive."""
    while items:
        yield items.pop(0)
