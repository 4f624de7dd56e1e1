"""Counts the work of a repeated call for each workload of `opcli bench`. `python -m ptx.counts` prints the table."""

from typing import NamedTuple

import numpy as np

import opcli
from opcli import ops
from opcli.bench.measure import least_traffic
from opcli.bench.subjects import completed, workloads
from opcli.checks.conformance import directions
from opcli.checks.problem import Problem
from opcli.kernels.gpu.card import open_card
from opcli.kernels.gpu.launch import launcher_on
from ptx.runner import Runner
from ptx.stubs import installed

SECTOR, WORK = 32, 400_000  # bytes; and the entries that a workload is cut down to
HEADER = "| Workload | Launches | Products | Waits | Sectors ÷ least | Loads of 16 bytes |\n|---|--:|--:|--:|--:|--:|"


class Counts(NamedTuple):
    name: str
    grad: bool
    is_sparse: bool
    launches: int
    products: int
    waits: int
    setups: int
    """Allocations that no pool could serve, new streams and loads of a kernel."""
    sectors: float
    """Those that are touched, each once for a block, over the least: each tensor once."""
    wide: float | None
    """The share of the largest float tensor's bytes that are loaded 16 at a time."""

    def row(self):
        wide = "" if self.wide is None else f"{self.wide:.0%}"
        sectors = "" if self.products else f"{self.sectors:.2f}"
        return f"| {self.name} | {self.launches} | {self.products or ''} | {self.waits} | {sectors} | {wide} |"


def smaller(operator, workload):
    """With fewer rows, and a table's classes cut too. The widths stay."""
    sizes = dict(workload.sizes)
    if "width" in sizes and "classes" in sizes:
        sizes |= {"classes": min(sizes["classes"], 1000)} | ({"samples": 64} if "samples" in sizes else {})
    across = sizes.get("width", sizes.get("classes", 1) if operator.differentiated else 1)
    sizes["rows"] = min(
        sizes["rows"], max(WORK // across // (8 if any(each.table.gathered_by for each in operator.inputs) else 1), 8)
    )
    sizes |= {"length": min(sizes["length"], sizes["rows"] // 2)} if "length" in sizes else {}
    tensors, attrs = workload.build(np.random.default_rng(0), **sizes)
    return completed(Problem(operator, tensors, attrs).as_type(workload.dtype))


def on_card(tensors):
    with (card := open_card()).driver:
        return {name: launcher_on(card, card.kernels).put(np.asarray(value)) for name, value in tensors.items()}


def count(operator, workload):
    problem = smaller(operator, workload)
    for grad in directions(operator):
        with installed(Runner()) as runner:
            tensors = on_card(problem.inputs(grad))
            for _ in range(3):
                runner.counts.clear()
                runner.products.clear()
                machine, data = (
                    runner.machine,
                    max(tensors.values(), key=lambda each: (each.dtype.kind != "i", each.nbytes)),
                )
                machine.watched, machine.watched_size = data.address, data.nbytes
                machine.sectors = machine.loaded = machine.loaded_wide = 0
                opcli.run(operator.name, tensors, grad=grad, device="gpu", **problem.attrs)
            counts = runner.counts
        least = sum(least_traffic(problem.bound(grad), SECTOR).values())
        yield Counts(
            f"{operator.name}, {workload.name}" + ", gradient" * grad,
            grad,
            grad and problem.attrs.get("is_sparse", False),
            counts["launches"],
            len(runner.products),
            counts["waits"],
            counts["allocations"] + counts["streams"] + counts["loads"],
            (machine.sectors * SECTOR + counts["bytes cleared"]) / least,
            machine.loaded_wide / machine.loaded if machine.loaded else None,
        )


def all_workloads():
    return [(op, each) for op in ops.operators() if op.passes("cuda") for each in workloads(op) if each.name != "small"]


if __name__ == "__main__":
    print(HEADER, *(counts.row() for pair in all_workloads() for counts in count(*pair)), sep="\n")
