"""All that a loss's kernels know of padding: each row's labels, and which of them count."""

from typing import NamedTuple

from opcli.kernels.primitives import Matrix, present

BAD = -1


class Targets(NamedTuple):
    labels: Matrix
    """[N, NT], or None if the operator has no hard labels and every row counts."""
    ignored: int
    """The label that does not count. A row of such labels is not read, and its results are 0."""


def counts(targets: Targets, i: int) -> bool:
    found = not present(targets.labels)
    for t in range(targets.labels.shape[1]):
        found |= targets.labels[i, t] != targets.ignored
    return found


def counted_labels(targets: Targets, i: int, classes: int) -> int:
    """How many of the row's labels count, or BAD if one lies outside [0, classes)."""
    count = 0
    for t in range(targets.labels.shape[1]):
        label = targets.labels[i, t]
        if label != targets.ignored:
            if label < 0 or label >= classes:
                return BAD
            count += 1
    return count
