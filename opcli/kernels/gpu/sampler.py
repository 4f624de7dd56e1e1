"""The sampler's expected counts. Its list of classes is drawn on the host."""

import math
from typing import Any

from numba import cuda

from opcli.host import Array
from opcli.kernels.gpu import device, kernel, log
from opcli.kernels.gpu.launch import Streams, flat
from opcli.kernels.sampler import Draw


@kernel
def count_expected(classes: Array, samples: int, tries: int, log_range: Any, q: Array, log_q: Array) -> None:
    real = q.dtype.type
    for at in range(cuda.grid(1), len(classes), cuda.gridsize(1)):
        p = real(math.log1p(real(1) / (real(max(classes[at], 0)) + real(1)))) / log_range
        q[at] = real(samples) * p if tries == samples else -real(math.expm1(real(tries) * real(math.log1p(-p))))
        log_q[at] = log(q[at], real)


@device
def is_label(sample: int, labels: Array, i: int) -> bool:
    found = False
    for t in range(labels.shape[1]):
        found |= labels[i, t] == sample
    return found


def expected_counts(gpu: Streams, name: str, drawn: Draw, classes: Any, dtype: Any) -> tuple[Any, Any]:
    """Q and log Q, shaped like `classes`. They last until `name` is used again."""
    q, log_q = (gpu.scratch(f"{name} {part}", tuple(classes.shape), dtype) for part in ("Q", "log Q"))
    args = flat(classes), len(drawn.classes), drawn.tries, dtype.type(drawn.log_range), flat(q), flat(log_q)
    gpu.run(count_expected, classes.size, *args)
    return q, log_q
