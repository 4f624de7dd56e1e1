"""Finds a table's rows in use on the card: a bit for each row, and a row's number is that of the bits before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opcli.kernels.launch import Launcher
from opcli.kernels.primitives import Matrix, popcount, rank, set_bit, team
from opcli.kernels.scalars import team_prefix, team_sum

CHUNK = 256  # words of 32 bits


class Marks(NamedTuple):
    words: Matrix
    before: Matrix
    """The bits that are set before each word, and at its end those in all."""
    in_chunk: Matrix


def mark(i: int, slots: Matrix, marks: Marks) -> None:
    if slots[i] >= 0:
        set_bit(marks.words, slots[i])


def count_chunk(chunk: int, marks: Marks) -> None:
    count = 0
    for word in range(chunk * CHUNK + rank(), min((chunk + 1) * CHUNK, len(marks.words)), team()):
        count += popcount(marks.words[word])
    count = team_sum(count)
    if rank() == 0:
        marks.in_chunk[chunk] = count


def list_rows(chunk: int, marks: Marks, rows: Matrix) -> None:
    reached = 0
    for earlier in range(rank(), chunk, team()):
        reached += marks.in_chunk[earlier]
    reached = team_sum(reached)
    end = min((chunk + 1) * CHUNK, len(marks.words))
    for first in range(chunk * CHUNK, end, team()):
        word = first + rank()
        bits = marks.words[word] & 0xFFFFFFFF if word < end else 0
        below, in_all = team_prefix(popcount(bits))
        place = reached + below
        reached += in_all
        if word < end:
            marks.before[word] = place
        while bits:
            rows[place] = word * 32 + popcount((bits & -bits) - 1)
            bits &= bits - 1
            place += 1
    if end == len(marks.words) and rank() == 0:
        marks.before[end] = reached


def renumber(i: int, slots: Matrix, marks: Marks) -> None:
    row = slots[i] + 0
    if row >= 0:
        slots[i] = marks.before[row >> 5] + popcount(marks.words[row >> 5] & ((1 << (row & 31)) - 1))


def find_rows(gpu: Launcher, height: int, picked: Sequence[Any]) -> Any:
    """The rows that are picked, ascending. Each pick that is 0 or more becomes its row's place among them.

    The host waits once, to hear how many there are.
    """
    words = height // 32 + 1
    chunks = -(-words // CHUNK)
    marks = Marks(gpu.zeros((words,), np.int32), gpu.empty((words + 1,), np.int64), gpu.empty((chunks,), np.int64))
    rows = gpu.empty((min(height, sum(slots.size for slots in picked)),), np.int64)
    picks = [slots.reshape(slots.size) for slots in picked]
    for slots in picks:
        gpu.run(mark, len(slots), 0, slots, marks)
    gpu.run(count_chunk, chunks, 0, marks, team=gpu.team_for(32))
    gpu.run(list_rows, chunks, 0, marks, rows, team=gpu.team_for(32))
    for slots in picks:
        gpu.run(renumber, len(slots), 0, slots, marks)
    return rows[: int(np.asarray(marks.before[words:])[0])]
