"""sampled-softmax-loss on both devices.

The sampled rows of W are gathered once, after NT rows of zeros. So one product gives a panel of logits [rows, NT+S],
whose first columns are then filled in from the labels' own rows.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opcli.host import memory
from opcli.kernels import LANES, panels
from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import (
    Matrix,
    cast,
    fma,
    load,
    present,
    rank,
    store,
    team,
    team_barrier,
    total,
    type_of,
    where,
)
from opcli.kernels.sampler import as_columns, draw, expected_counts, is_label
from opcli.kernels.scalars import team_sum, tol, tol_vector
from opcli.kernels.signature import Kernel
from opcli.kernels.softmax import Slopes, run_softmax, softmax_gradient, softmax_loss
from opcli.kernels.tables import FoundRows, Picks, RowIndex, gather, locate, row_index
from opcli.kernels.targets import BAD, Targets, counted_labels, counts
from opcli.ops.job import Block, Pass
from opcli.ops.sampling import hit_penalty, sample_of

ALIGNED = 8  # a panel's columns are a multiple of this, for the sake of vectors and of the product


class Model(NamedTuple):
    w: Matrix
    bias: Matrix
    lookup: RowIndex
    classes: Matrix
    """[1, columns], with −1 where there is no negative."""
    shift: Matrix
    """Bias − log Q of each of them."""
    penalty: float


class Panel(NamedTuple):
    x: Matrix
    targets: Targets
    z: Matrix
    slots: Matrix
    """Gets the rows of the W that is held for the labels, or −1."""


class Own(NamedTuple):
    """Of a panel's labels."""

    log_q: Matrix
    columns: Matrix
    """Gets their columns in z, or −1."""


def add_bias(j: int, bias: Matrix, slots: Matrix, shift: Matrix) -> None:
    shift[0, j] += bias[slots[j], 0] if slots[j] >= 0 else 0


def complete(i: int, model: Model, panel: Panel, own: Own) -> bool:
    """Turn a row of products into SampledLogits."""
    z = panel.z
    targets = panel.targets
    real = type_of(z)
    bad = counted_labels(targets, i, model.lookup.height) == BAD
    for j in range(rank() * LANES, z.shape[1], team() * LANES):
        classes = load(model.classes, 0, j)
        logits = load(z, i, j) + load(model.shift, 0, j)
        logits = tol_vector(where(is_label(classes, targets, i), logits - model.penalty, logits))
        store(z, i, j, where(classes < 0, -math.inf, logits))
    team_barrier()  # so that no vector above overwrites a label's column, which is written below
    for t in range(targets.labels.shape[1]):
        slot = -1 if bad or targets.labels[i, t] == targets.ignored else locate(targets.labels[i, t], model.lookup)
        products = cast(0, z)
        for c in range(rank() * LANES, panel.x.shape[1] if slot >= 0 else 0, team() * LANES):
            products = fma(load(panel.x, i, c), load(model.w, slot, c), products)
        value = team_sum(total(products))
        if rank() == 0:
            panel.slots[i, t] = slot
            own.columns[i, t] = t if slot >= 0 else -1
            if slot >= 0:
                z[i, t] = tol(value + (model.bias[slot, 0] if present(model.bias) else real(0)) - own.log_q[i, t], z)
    team_barrier()  # so that the whole team sees the labels' columns
    return bad


def forward(i: int, model: Model, panel: Panel, own: Own, loss: Matrix) -> bool:
    bad = complete(i, model, panel, own)
    softmax_loss(i, panel.z, Targets(own.columns, -1), loss)
    return bad


def slopes(i: int, model: Model, panel: Panel, own: Own, out: Slopes) -> bool:
    bad = complete(i, model, panel, own)
    softmax_gradient(i, panel.z, Targets(own.columns, -1), out)
    return bad


def add_label_rows(i: int, w: Matrix, panel: Panel, sampled_part: Matrix, dx: Matrix) -> None:
    """Complete X@GRAD with the labels' part."""
    for c in range(rank() * LANES, dx.shape[1], team() * LANES):
        sums = load(sampled_part, i, c) if counts(panel.targets, i) else cast(0, dx)
        for t in range(panel.slots.shape[1]):
            if panel.slots[i, t] >= 0:
                sums = fma(panel.z[i, t], load(w, panel.slots[i, t], c), sums)
        store(dx, i, c, sums)


def accumulate(j: int, part: Matrix, bias_part: Matrix, sums: Matrix) -> None:
    """The last column of `sums`, which are float64, is the bias's."""
    for c in range(rank(), sums.shape[1], team()):
        sums[j, c] += part[j, c] if c < part.shape[1] else bias_part[j, 0]


def deliver(k: int, order: Matrix, slots: Matrix, sums: Matrix, dw: Matrix, dbias: Matrix) -> None:
    """Add `sums` at their slots. `order` sorts the slots, and the first of equal ones adds all their rows."""
    slot = slots[order[k]]
    if slot < 0 or (k > 0 and slots[order[k - 1]] == slot):
        return
    for c in range(rank(), sums.shape[1], team()):
        value = 0.0
        other = k
        while other < len(order) and slots[order[other]] == slot:
            value += sums[order[other], c]
            other += 1
        if c < dw.shape[1]:
            dw[slot, c] += value
        else:
            dbias[slot, 0] += value


class InPanels(Pass[Launcher]):
    sampled: Any = None

    def gather_samples(self, block: Block) -> None:
        if self.sampled is not None:
            return
        plan = self.plan
        launcher = self.launcher
        held = self.job.table_rows.get("W")
        sample = sample_of(self.job)
        self.law = draw(sample)[1]
        columns = plan["NT+S"] + -plan["NT+S"] % ALIGNED
        memory.require(
            columns * (plan["D"] + 1) * (plan.dtype.itemsize + (12 if plan.grad else 0)), "the sampled part of W"
        )
        listed = as_columns(sample, plan["NT"], columns, plan.dtype)
        classes = listed.classes[0]
        self.slots = classes if held is None else np.where(classes < 0, -1, np.searchsorted(held, classes))
        slots = launcher.put(self.slots)
        shift = launcher.put(-listed.log_q)
        if "Bias" in block:
            launcher.run(add_bias, columns, 64, block["Bias"], slots, shift)
        factors = plan.dtype if plan.grad else launcher.factor_type(block["X"].dtype, block["W"].dtype, plan.dtype)
        self.sampled = gather(launcher, block["W"], factors, slots)
        index = row_index(launcher, held, plan["K"])
        on_device = slots.reshape(1, -1) if held is None else launcher.put(listed.classes)
        self.model = Model(block["W"], block.get("Bias"), index, on_device, shift, hit_penalty(plan))

    def panels(self, block: Block, slots: Any) -> Iterator[tuple[slice, Panel]]:
        launcher = self.launcher
        dtype = self.plan.dtype
        labels, ignored = block.targets
        self.gather_samples(block)
        for rows in panels.spans(len(labels), panels.panel_rows(launcher, len(self.sampled) + self.plan["D"], dtype)):
            targets = Targets(labels[rows], ignored)
            x = block["X"][rows]
            if self.plan.grad or x.dtype != self.sampled.dtype:  # a gradient must not add up what lies in the padding
                x = gather(launcher, x, self.sampled.dtype, None, targets)
            yield rows, Panel(x, targets, launcher.empty((len(x), len(self.sampled)), dtype), slots[rows])

    def launch(self, kernel: Kernel, panel: Panel, out: Any) -> None:
        """Fill a panel with its products, and run a kernel on its rows."""
        launcher = self.launcher
        labels = panel.targets.labels
        launcher.matmul(panel.x, self.sampled, panel.z, flip_b=True)
        log_q = expected_counts(launcher, self.law, labels, self.plan.dtype)[1]
        own = Own(log_q, launcher.empty(labels.shape, np.int64))
        rows = (panel.z, panel.z) if self.plan.grad else (panel.z,)
        run_softmax(launcher, kernel, rows, self.model, panel, own, out, also=(panel.x, self.model.w))


class Forward(InPanels):
    def __call__(self, block: Block) -> None:
        for rows, panel in self.panels(block, self.launcher.empty(block["Labels"].shape, np.int64)):
            self.launch(forward, panel, block["Loss"][rows])


class Gradient(InPanels):
    listed: Any = None
    """The gradient of the sampled rows, and then of their bias."""

    def prepare(self) -> None:
        self.is_summing = "W@GRAD" in self.plan.outputs or "Bias@GRAD" in self.plan.outputs
        self.listed_slots: list[Any] = []
        """The slots of the sampled rows among the sums, on the device, once they are known."""
        if self.is_summing:
            self.sums = self.row_sums("W", self.listed_slots)

    def write_slopes(self, panel: Panel, out: Slopes) -> None:
        self.launch(slopes, panel, out)

    def _add_listed(self, panel: Panel) -> None:
        launcher = self.launcher
        columns, width = self.sampled.shape
        if self.listed is None:
            self.listed = launcher.zeros((columns, width + 1), np.float64)
        part = launcher.empty((columns, width), panel.z.dtype)
        bias_part = launcher.empty((columns, 1), panel.z.dtype)
        launcher.matmul(panel.z, panel.x, part, flip_a=True)
        launcher.matmul(panel.z, panels.ones(launcher, len(panel.z), panel.z.dtype), bias_part, flip_a=True)
        launcher.run(accumulate, columns, 20 * width, part, bias_part, self.listed, team=launcher.team_for(width))

    def __call__(self, block: Block) -> None:
        launcher = self.launcher
        shape = block["Labels"].shape
        slots = launcher.empty(shape, np.int64)
        at_labels = launcher.empty(shape, self.plan.dtype)
        for rows, panel in self.panels(block, slots):
            self.write_slopes(panel, Slopes(block["Loss@GRAD"][rows], at_labels[rows], panel.z))
            if "X@GRAD" in block:
                dx = block["X@GRAD"][rows]
                part = dx if dx.dtype == self.plan.dtype else launcher.empty(dx.shape, self.plan.dtype)
                launcher.matmul(panel.z, self.sampled, part)
                launcher.run_rows(add_label_rows, len(dx), (dx, block["W"]), block["W"], panel, part, dx)
            if self.is_summing:
                self._add_listed(panel)
        if self.is_summing:
            self.listed_slots[:] = self.listed_slots or [launcher.put(self.slots)]
            self.sums.add(Picks(slots, at_labels, block["X"]))

    def finish(self) -> dict[str, Any]:
        if not self.is_summing:
            return {}
        launcher = self.launcher
        gradients = self.sums.finish()
        dw, dbias = (each.values if type(each) is FoundRows else each for each in gradients)
        if self.listed is not None:
            args = launcher.put(np.argsort(self.slots, kind="stable")), *self.listed_slots, self.listed, dw, dbias
            launcher.run(deliver, len(self.slots), 20 * dw.shape[1], *args, team=launcher.team_for(dw.shape[1]))
        return dict(zip(("W@GRAD", "Bias@GRAD"), gradients, strict=True))
