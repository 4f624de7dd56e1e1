"""sample-logits on the GPU: a thread for each sampled entry."""

import numpy as np
from numba import cuda

from opcli.host import Array
from opcli.kernels import HUGE
from opcli.kernels.gpu import first_cell, kernel, log, next_cell, refuse, tol
from opcli.kernels.gpu.launch import Streams
from opcli.kernels.gpu.sampler import expected_counts, is_label
from opcli.ops.job import Block, Pass
from opcli.ops.sample_logits import own_classes
from opcli.ops.sampling import drawn


@kernel
def forward(
    logits: Array,
    labels: Array,
    own: Array,
    own_q: Array,
    shared: Array,
    shared_q: Array,
    remove_hits: bool,
    samples: Array,
    probabilities: Array,
    out: Array,
    sampled_labels: Array,
    fault: Array,
) -> None:
    """A row's classes are its `own`, which begin with its `labels`, and then the `shared` list."""
    real, true, count = logits.dtype.type, labels.shape[1], own.shape[1]
    cell = first_cell(out.shape[1])
    while cell[0] < len(out):
        i, j = cell[0], cell[1]
        sample, q = (own[i, j], own_q[i, j]) if j < count else (shared[j - count], shared_q[j - count])
        if sample < 0 or sample >= logits.shape[1] or q < real(0) or (j < true and sample != labels[i, j]):
            refuse(fault, i)
        else:
            hit = remove_hits and j >= true and is_label(sample, labels, i)
            value = (logits[i, sample] - real(HUGE) if hit else logits[i, sample]) - tol(log(q, real), real)
            out[i, j] = real(-HUGE) if hit and q == real(0) else tol(value, real)
            samples[i, j], probabilities[i, j] = sample, q
        if j < true:
            sampled_labels[i, j] = j
        cell = next_cell(cell, out.shape[1])


@kernel
def scatter(own: Array, shared: Array, labels: Array, dy: Array, dx: Array, fault: Array) -> None:
    count, cell = own.shape[1], first_cell(dy.shape[1])
    while cell[0] < len(dy):
        i, j = cell[0], cell[1]
        sample = own[i, j] if j < count else shared[j - count]
        if sample < 0 or sample >= dx.shape[1] or (j < labels.shape[1] and sample != labels[i, j]):
            refuse(fault, i)
        else:
            cuda.atomic.add(dx, (i, sample), dy[i, j])
        cell = next_cell(cell, dy.shape[1])


class Forward(Pass[Streams]):
    def prepare(self) -> None:
        job, gpu = self.job, self.on
        self.shared = gpu.nothing(np.int64, 1), gpu.nothing(job.dtype, 1)
        if "CustomizedSamples" not in job:
            classes = gpu.keep(drawn(job).classes)
            self.shared = classes, expected_counts(gpu, "list", drawn(job), classes, job.dtype)[0]

    def __call__(self, block: Block) -> None:
        job, gpu, labels = self.job, self.on, block["Labels"]
        if "CustomizedSamples" in job:
            own = block["CustomizedSamples"], block["CustomizedProbabilities"]
        else:
            own = labels, expected_counts(gpu, "labels", drawn(job), labels, job.dtype)[0]
        inputs = block["Logits"], labels, *own, *self.shared, job.attrs["remove_accidental_hits"]
        outputs = (block[name] for name in ("Samples", "Probabilities", "SampledLogits", "SampledLabels"))
        gpu.run(forward, block["Samples"].size, *inputs, *outputs, gpu.fault)


class Gradient(Pass[Streams]):
    def prepare(self) -> None:
        self.own, self.must_match = own_classes(self.job)
        self.shared = self.on.keep(drawn(self.job).classes if self.own == "Labels" else None)

    def __call__(self, block: Block) -> None:
        labels, dy = block["Labels"] if self.must_match else self.on.nothing(np.int64), block["SampledLogits@GRAD"]
        self.on.run(scatter, dy.size, block[self.own], self.shared, labels, dy, block["Logits@GRAD"], self.on.fault)
