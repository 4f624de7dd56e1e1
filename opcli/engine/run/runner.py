"""The one executor. A call on arrays gives it one block, a file a loop of blocks, and a worker a part of that loop."""

import importlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeAlias

from opcli.engine.plan.program import ROW, SEQUENCE, Sweep
from opcli.errors import InputError, Option
from opcli.host import memory
from opcli.kernels.launch import Launcher
from opcli.kernels.tables import FoundRows, as_dense, gather
from opcli.ops.declare import Operator
from opcli.ops.job import Block, Job, Pass
from opcli.ops.plan import Slot
from opcli.ops.tensors import GRAD, Role

Slabs: TypeAlias = Iterable[tuple[int, Any]]
"""A matrix in consecutive pieces, each with its first row."""


@cache
def _pass_class(operator: Operator, device: str, module: str, name: str) -> type[Pass[Any]]:
    if (own := operator.passes(device)) is None:
        raise InputError(f"{operator.name} has no kernels for a GPU. Run it with ", Option("device", "cpu"))
    return getattr(importlib.import_module(module) if module else own, name)


def allocate(launcher: Launcher, slot: Slot, count: int) -> Any:
    """Room for `count` rows of a result."""
    if (size := count * slot.width * slot.dtype.itemsize) > memory.SMALL and launcher.module == "cpu":
        memory.require(size, f"the result {slot.label}")
    return (launcher.zeros if slot.picks else launcher.empty)((count, slot.width), slot.dtype)


class Runner:
    def __init__(self, job: Job, sweep: Sweep, launcher: Launcher, tables: Mapping[str, Any]) -> None:
        """`tables` are the tensors that no block holds a part of, on the launcher's device."""
        self._sweep = sweep
        self._launcher = launcher
        self._tables = tables
        self._sparse = job.plan.sparse
        self._passes = []
        for node in sweep.nodes:
            kernels = _pass_class(job.plan.operator, launcher.module, node.module, node.name)
            self._passes.append((node, kernels(job, launcher)))

    def run(self, block: Block) -> None:
        """Compute a block. The results that it brings no room for are allocated, and left in it."""
        if self._tables:
            block.update(self._tables)
        for name, slot in self._sweep.writes.items():
            role = slot.tensor.role
            if (role is ROW or role is SEQUENCE) and name not in block:
                block[name] = allocate(self._launcher, slot, len(block.rows if role is ROW else block.sequences))
        for node, kernels in self._passes:
            if not block.rows and not (block.sequences and kernels.takes_empty_sequences):
                continue
            if self._sweep.is_shared and not node.module:
                kernels(block.holding({name: block[name] for name in node.reads + node.writes if name in block}))
            else:
                kernels(block)

    def _in_form(self, sums: Any, name: str) -> Any:
        """A table's gradient in its own type, and dense unless it is to be sparse."""
        slot = self._sweep.writes[name]
        if type(sums) is not FoundRows:
            return sums if sums.dtype == slot.dtype else gather(self._launcher, sums, slot.dtype)
        if name not in self._sparse:
            return as_dense(self._launcher, sums, slot.shape[0], slot.dtype)
        return sums if sums.values.dtype == slot.dtype else FoundRows(sums.rows, self._in_form(sums.values, name))

    def finish(self) -> dict[str, Slabs]:
        """The results that no block holds. Those of the role TABLE or TILED add up over the parts of a job."""
        finished: dict[str, Slabs] = {}
        for node, kernels in self._passes:
            for name, values in kernels.finish().items():
                if name in node.writes:
                    finished[name] = [(0, self._in_form(values, name))]
        for name in self._tables:
            if name + GRAD in self._sweep.writes and self._sweep.reads[name].tensor.role is Role.TILED:
                finished[name + GRAD] = self._tables[name].gradient()
        return finished
