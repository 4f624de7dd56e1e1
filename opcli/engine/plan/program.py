"""A program: a plan, the nodes that compute it, and the guards on the shapes that it serves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opcli.host import Array, Shape
from opcli.host.forks import cached_property
from opcli.ops.plan import Plan, Slot
from opcli.ops.specs import Node
from opcli.ops.tensors import Kind, Role

ROW, SEQUENCE = Role.ROW, Role.SEQUENCE


class Guard(NamedTuple):
    """An input's shape is `before`, then the axes that count its rows or its sequences, then `after`."""

    role: Role
    before: Shape
    after: Shape


@dataclass(frozen=True, slots=True)
class Sweep:
    """Nodes that go through the blocks together."""

    nodes: tuple[Node, ...]
    reads: Mapping[str, Slot]
    """The inputs, and what earlier sweeps wrote."""
    writes: Mapping[str, Slot]
    is_shared: bool = False
    """It has several of the operator's own passes, and each must see only its own tensors."""


def size_class(count: int) -> int:
    """All that a program may depend on of a count: whether it is 0, 1, within int32, or beyond."""
    return count if count < 2 else 2 if count < 2**31 else 3


@dataclass(frozen=True)
class Program(Plan):
    nodes: tuple[Node, ...]
    slots: Mapping[str, Slot]
    """Every tensor that is given or written."""
    guards: Mapping[str, Guard]
    size_classes: tuple[int, ...]
    """Those of the rows, of the sequences, and of each leading axis if there are several."""
    fixed_lead: Shape | None
    """The leading axes, unless they are symbolic."""
    by_sequence: bool
    """Blocks come with offsets: the last level of the LoD, or else the last of the leading axes."""
    checks_offsets: bool
    derived: Mapping[str, Callable[[Array], Any]]
    """The attributes that each job brings itself."""
    screens: tuple[Callable[[Any, Any], None], ...]
    """Checks of the indices as a whole, which run before the kernels."""
    is_likelihood: bool
    scratch: int
    most_rows: int

    def measure(self, inputs: Mapping[str, Any], sequences: int | None) -> tuple[Shape, int, int] | None:
        """The leading axes, rows and sequences of inputs with these `shape`s, or None if it does not serve them.

        `sequences` is that of the LoD's last level, if there is one.
        """
        lead = self.fixed_lead
        if lead is None:
            name, start = self._first_by_rows
            lead = inputs[name].shape[start : start + self.axes]
        if len(lead) != self.axes:
            return None
        rows = math.prod(lead)
        if sequences is None:
            sequences = math.prod(lead[:-1])
        for name, (role, before, after) in self.guards.items():
            counted = lead if role is ROW else (sequences,) if role is SEQUENCE else ()
            if inputs[name].shape != before + counted + after:
                return None
        classes: Shape = size_class(rows), size_class(sequences)
        if self.axes > 1:
            classes += tuple(map(size_class, lead))
        return (lead, rows, sequences) if classes == self.size_classes else None

    @cached_property
    def _first_by_rows(self) -> tuple[str, int]:
        return next((name, len(guard.before)) for name, guard in self.guards.items() if guard.role is ROW)

    def _sweep(self, nodes: Sequence[Node]) -> Sweep:
        """Nodes that read or write nothing only prepare a block, so each sweep has its own."""
        read = {name for node in nodes for name in node.reads}
        helpers = [
            node for node in self.nodes if not node.writes or (not node.reads and read.intersection(node.writes))
        ]
        nodes = [node for node in self.nodes if node in nodes or node in helpers]
        writes = {name: self.slots[name] for node in nodes for name in node.writes}
        reads = {name: self.slots[name] for node in nodes for name in node.reads if name not in writes}
        return Sweep(tuple(nodes), reads, writes, sum(not node.module for node in nodes) > 1)

    def row_axes(self, name: str) -> int:
        """How many of an input's stored axes make the rows of its matrix."""
        role, before, _ = self.guards[name]
        return len(before) + (self.axes if role is ROW else 1)

    @cached_property
    def indices(self) -> Mapping[str, Slot]:
        """The indices and the mask that are read, but for those that go by sequences."""
        slots = self.whole.reads.items()
        return {
            name: slot
            for name, slot in slots
            if slot.tensor.kind is not Kind.FLOAT and slot.tensor.role is not SEQUENCE
        }

    @cached_property
    def tables(self) -> tuple[str, ...]:
        return tuple(name for name, slot in self.whole.reads.items() if slot.tensor.role in (Role.TABLE, Role.TILED))

    @cached_property
    def has_rest(self) -> bool:
        """Whether a result goes neither by rows nor by sequences, so that no block holds it."""
        return any(slot.tensor.role not in (ROW, SEQUENCE) for slot in self.outputs.values())

    @cached_property
    def whole(self) -> Sweep:
        """All the nodes, for a job of one block."""
        return self._sweep(self.nodes)

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        """For a job of many blocks. A sequence's row is complete only once its sweep has ended."""
        groups: list[list[Node]] = [[]]
        for node in (node for node in self.nodes if node.reads and node.writes):
            pending = {
                name for other in groups[-1] for name in other.writes if self.slots[name].tensor.role is SEQUENCE
            }
            if pending.intersection(node.reads):
                groups.append([])
            groups[-1].append(node)
        return tuple(map(self._sweep, groups))

    def __str__(self) -> str:
        lines = [f"{self.name}, in {self.dtype}"]
        for name, (role, before, after) in self.guards.items():
            counted = [f"N{axis}" for axis in range(self.axes)] if role is ROW else ["B"] if role is SEQUENCE else []
            lines.append(f"  {name} [{', '.join(map(str, (*before, *counted, *after)))}]")
        lines += [f"  {node.name}({', '.join(node.reads)}) → {', '.join(node.writes) or '-'}" for node in self.nodes]
        return "\n".join(lines)
