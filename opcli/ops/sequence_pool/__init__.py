"""sequence-pool: one row for each sequence of a LoD tensor."""

import math

import numpy as np

from opcli.ops.declare import Attribute, Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job, refuse_first

POWERS = {"SUM": 0.0, "SQRT": 0.5, "AVERAGE": 1.0}  # of the length that divides the sum
POOLTYPES = {name: name for name in ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")} | {"MEAN": "AVERAGE"}
MAX_INDEX = Tensor("MaxIndex", "B ...", "for MAX, the row of each maximum", Kind.INTEGER, Role.SEQUENCE, optional=True)


def choose(job: Job) -> None:
    if "MaxIndex" in job and "pooltype" in job.defaulted:
        raise job.refusal(
            "MaxIndex is there, so this looks like a dump of MAX, but no pooltype is given. "
            "Give --pooltype MAX, or another type to leave MaxIndex aside"
        )
    if job.attrs["pooltype"] != "MAX":
        job.drop("MaxIndex")


def plan(job: Job) -> None:
    pooltype, rows = job.attrs["pooltype"], job["T"]
    job.dtypes["MaxIndex"] = np.dtype(np.int32 if rows < 2**31 else np.int64)
    chosen = math.prod(job.shapes["X"][1:]) * job["B"] / max(rows, 1)  # entries for each row of X
    if pooltype != "MAX" or job.attrs["is_test"]:
        job.omitted.add("MaxIndex")
    if job.grad:
        job.unread.add("X")
        if pooltype not in POWERS:
            job.picks["X@GRAD"] = chosen
        if pooltype == "MAX" and "MaxIndex" not in job:
            job.recomputed = "MaxIndex"
    elif pooltype in ("FIRST", "LAST"):
        job.picks["X"] = chosen


def explain(job: Job, block: Block, sequence: int) -> None:
    begin, end = block.offsets[sequence : sequence + 2]
    index = block["MaxIndex"]
    bad = np.zeros(index.shape, bool)
    bad[sequence] = (index[sequence] < begin) | (index[sequence] >= end) if end > begin else index[sequence] != -1
    inside = f"holds rows {begin} to {end - 1} of X" if end > begin else "is empty, so it must be -1"
    refuse_first(job, block, "MaxIndex", bad, f", but sequence {block.sequences[sequence]} {inside}")


OPERATOR = Operator(
    name="sequence-pool",
    summary="Reduce each sequence of rows to one row.",
    formula="""\
The last LoD level cuts the rows of X into B sequences. For one of n rows:
SUM  Σ rows     AVERAGE  Σ rows / n     SQRT  Σ rows / √n
MAX  the maximum of each column; a NaN wins, and the first row on ties
FIRST, LAST  that row.  An empty sequence gives pad_value.""",
    inputs=(Tensor("X", "T ...", "the rows, with offsets X@LOD0, X@LOD1, ...", grad=True, lod=slice(None)),),
    outputs=(Tensor("Out", "B ...", "the pooled rows", role=Role.SEQUENCE, lod=slice(-1)), MAX_INDEX),
    stored=(MAX_INDEX,),
    attributes=(
        Attribute("pooltype", str, "AVERAGE", "How a sequence is reduced.", POOLTYPES),
        Attribute("pad_value", float, 0.0, "The result for an empty sequence."),
        Attribute("is_test", bool, False, "Leave MaxIndex out."),
    ),
    differentiated="Out",
    choose=choose,
    plan=plan,
    explain=explain,
)
