"""sample-logits on the CPU. It reads only the logits that are sampled."""

import numpy as np

from opcli.host import Array
from opcli.kernels import HUGE
from opcli.kernels.functions import log, tol
from opcli.kernels.jit import kernel
from opcli.kernels.launch import Scratch, Threads
from opcli.kernels.sampler import expected_counts, is_label
from opcli.kernels.simd import LANES, cast, lanes, load, prefetch, store_over, where
from opcli.ops.job import Block, Pass, nothing
from opcli.ops.sample_logits import own_classes
from opcli.ops.sampling import drawn

AHEAD = 64  # entries that are prefetched at least


@kernel
def from_list(
    start: int,
    stop: int,
    logits: Array,
    labels: Array,
    label_q: Array,
    label_log_q: Array,
    classes: Array,
    ascending: Array,
    q: Array,
    log_q: Array,
    penalty: float,
    samples: Array,
    probabilities: Array,
    out: Array,
) -> int:
    """`classes`, `q` and `log_q` are [1, NT+S], with the list from column NT on."""
    true, columns = labels.shape[1], samples.shape[1]
    ahead = AHEAD // columns + 1
    for i in range(start, stop):
        for j in range(true):
            if labels[i, j] < 0 or labels[i, j] >= logits.shape[1]:
                return i
            prefetch(logits, i + ahead, labels[min(i + ahead, stop - 1), j])
            value = logits[i, labels[i, j]] - label_log_q[i, j]
            out[i, j] = HUGE if value == np.inf else -HUGE if value == -np.inf else value
            samples[i, j], probabilities[i, j] = labels[i, j], label_q[i, j]
        for j in range(true, columns):
            prefetch(logits, i + ahead, ascending[j - true])
            out[i, j] = logits[i, classes[0, j]]
        for j in range(true, columns, LANES):
            listed, gathered = load(classes, 0, j), load(out, i, j)
            store_over(samples, i, j, listed, stop)
            store_over(probabilities, i, j, load(q, 0, j), stop)
            masked = where(is_label(listed, labels, i), gathered - penalty, gathered)
            store_over(out, i, j, tol(masked - load(log_q, 0, j)), stop)
    return -1


@kernel
def from_customized(
    start: int, stop: int, logits: Array, labels: Array, samples: Array, q: Array, remove_hits: bool, out: Array
) -> int:
    true, columns = labels.shape[1], samples.shape[1]
    ahead = AHEAD // max(columns, 1) + 1
    for i in range(start, stop):
        later = min(i + ahead, stop - 1)
        for j in range(columns):
            sample = samples[i, j]
            if sample < 0 or sample >= logits.shape[1] or q[i, j] < 0 or (j < true and sample != labels[i, j]):
                return i
            prefetch(logits, later, samples[later, j])
            out[i, j] = logits[i, sample]
        for j in range(0, columns, LANES):
            hit = is_label(load(samples, i, j), labels, i) & (lanes() + j >= true) & remove_hits
            gathered, expected = load(out, i, j), load(q, i, j)
            value = tol(where(hit, gathered - HUGE, gathered) - tol(log(expected)))
            store_over(out, i, j, where(hit & (expected == 0), cast(-HUGE, out), value), stop)
    return -1


@kernel
def scatter(start: int, stop: int, own: Array, shared: Array, labels: Array, dy: Array, sums: Array, dx: Array) -> int:
    """A row's classes are its `own`, which begin with its `labels`, and then the `shared` list.

    Repeats add up in `sums`, one float64 row that is left as zeros. `dx` is only written: reading a page of
    fresh zeros before writing it would cost a second fault.
    """
    count = own.shape[1]
    for i in range(start, stop):
        for j in range(count):
            if own[i, j] < 0 or own[i, j] >= dx.shape[1] or (j < labels.shape[1] and own[i, j] != labels[i, j]):
                return i
        for j in range(dy.shape[1]):
            sample = own[i, j] if j < count else shared[j - count]
            sums[sample] += dy[i, j]
            dx[i, sample] = sums[sample]
        for j in range(dy.shape[1]):
            sums[own[i, j] if j < count else shared[j - count]] = 0
    return -1


class Forward(Pass[Threads]):
    def prepare(self) -> None:
        job = self.job
        if "CustomizedSamples" not in job:
            self.draw = drawn(job)
            classes = np.append(np.zeros(job["NT"], np.int64), self.draw.classes)[None]
            classes.flags.writeable = False
            self.listed = (
                classes,
                np.sort(self.draw.classes),
                *expected_counts(self.on, self.draw, classes, job.dtype),
            )

    def __call__(self, block: Block) -> None:
        job, logits, labels, out = self.job, block["Logits"], block["Labels"], block["SampledLogits"]
        row_bytes, remove_hits = 80 * job["NT+S"], job.attrs["remove_accidental_hits"]
        block["SampledLabels"][:] = np.arange(job["NT"])
        if "CustomizedSamples" in job:
            samples, q = block["CustomizedSamples"], block["CustomizedProbabilities"]
            self.on.run(from_customized, len(out), row_bytes, logits, labels, samples, q, remove_hits, out)
            block["Samples"][:], block["Probabilities"][:] = samples, q
        else:
            inputs = logits, labels, *expected_counts(self.on, self.draw, labels, job.dtype), *self.listed
            outputs = block["Samples"], block["Probabilities"], out
            self.on.run(from_list, len(out), row_bytes, *inputs, HUGE * remove_hits, *outputs)


class Gradient(Pass[Threads]):
    def __call__(self, block: Block) -> None:
        job, dx = self.job, block["Logits@GRAD"]
        own, must_match = own_classes(job)
        shared = drawn(job).classes if own == "Labels" else nothing(np.int64).ravel()
        labels = block["Labels"] if must_match else nothing(np.int64)
        args = block[own], shared, labels, block["SampledLogits@GRAD"], Scratch((job["K"],), np.float64), dx
        self.on.run(scatter, len(dx), 64 * job["NT+S"] + dx[:1].nbytes, *args)
