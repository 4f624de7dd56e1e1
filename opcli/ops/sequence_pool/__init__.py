"""sequence-pool: one row for each sequence of a LoD tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opcli.errors import InputError
from opcli.ops.declare import MASK, Attribute, Changes, Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job, refuse_first
from opcli.ops.plan import A_ROW_EACH_SEQUENCE, Inferred, Prelude, Specs

ROOTS = {"SUM": 0, "SQRT": 1, "AVERAGE": 2}  # the power of √length that divides the sum
POOLTYPES = {name: name for name in ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")} | {"MEAN": "AVERAGE"}
POOLING = (
    Attribute("pooltype", str, "AVERAGE", "How a sequence is reduced.", POOLTYPES),
    Attribute("pad_value", float, 0.0, "The result for an empty sequence."),
)
OUT = Tensor("Out", "B ...", "the pooled rows", role=Role.SEQUENCE, lod=slice(-1))
MAX_INDEX = Tensor("MaxIndex", "B ...", "for MAX, the row of each maximum", Kind.INTEGER, Role.SEQUENCE, optional=True)
CENSUS = Tensor("Census", "B 3", "the rows that count: how many, the first and the last", Kind.INDEX, Role.SEQUENCE)


def select(names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    if "MaxIndex" in names and "pooltype" not in given:
        raise InputError(
            "MaxIndex is there, so this looks like a dump of MAX, but no pooltype is given. "
            "Give --pooltype MAX, or another type to leave MaxIndex aside"
        )
    return {} if attrs["pooltype"] == "MAX" else {"MaxIndex": None}


def pooling(
    specs: Specs, counted_from: tuple[str, ...], forward: tuple[str, ...], outputs: tuple[Tensor, ...]
) -> Inferred:
    """A census is taken if there are inputs to take it from. A missing MaxIndex comes from the `forward` inputs."""
    is_max, census = specs.attrs["pooltype"] == "MAX", (CENSUS.name,) * bool(counted_from)
    preludes = [Prelude("Census", counted_from, (CENSUS,))] * bool(census)
    preludes += [Prelude("Forward", forward + census, outputs)] * (specs.grad and is_max and "MaxIndex" not in specs)
    index = np.dtype(np.int32 if specs["N"] < 2**31 else np.int64)
    return Inferred(dtypes={"MaxIndex": index}, omitted=["MaxIndex"] * (not is_max), preludes=tuple(preludes))


def infer(specs: Specs) -> Inferred:
    inferred, pooltype = (
        pooling(specs, ("Mask",) * ("Mask" in specs), ("X", "Mask"), (OUT, MAX_INDEX)),
        specs.attrs["pooltype"],
    )
    picked = ["X@GRAD"] * (pooltype not in ROOTS) + ["X"] * (pooltype in ("FIRST", "LAST"))
    return inferred._replace(
        picks=dict.fromkeys(picked, A_ROW_EACH_SEQUENCE),
        unread=["X"] * specs.grad,
        omitted=["MaxIndex"] if specs.attrs["is_test"] else inferred.omitted,
    )


def explain(job: Job, block: Block, sequence: int) -> None:
    index, begins, ends = block["MaxIndex"], block.offsets[:-1, None], block.offsets[1:, None]
    empty = block["Census"][:, :1] == 0 if "Census" in block else begins == ends
    bad = np.where(empty, index != -1, (index < begins) | (index >= ends))
    for s in np.flatnonzero(bad.any(1))[:1].tolist():
        inside = "is empty, so it must be -1" if empty[s, 0] else f"holds rows {begins[s, 0]} to {ends[s, 0] - 1}"
        refuse_first(job, block, "MaxIndex", bad, f", but sequence {block.sequences[s]} {inside}")
    left_out = block["Mask"][:, 0] == 0 if "Mask" in block else np.zeros(len(block.rows), bool)
    if "Ids" in block:
        left_out = left_out | (block["Ids"][:, 0] == job.attrs["padding_idx"])
    refuse_first(
        job, block, "MaxIndex", np.isin(index, np.flatnonzero(left_out) + block.rows.start), ", a row of padding"
    )


OPERATOR = Operator(
    name="sequence-pool",
    summary="Reduce each sequence of rows to one row.",
    formula="""\
The last LoD level cuts the rows of X into B sequences. For one of n rows:
SUM  Σ rows     AVERAGE  Σ rows / n     SQRT  Σ rows / √n
MAX  the maximum of each column; a NaN wins, and the first row on ties
FIRST, LAST  that row.  An empty sequence gives pad_value.
With X [B, T, ...] and Mask [B, T], each sequence is its rows whose entry is 1.""",
    inputs=(
        Tensor(
            "X",
            "N ...",
            "the rows, with offsets X@LOD0, X@LOD1, ...",
            otherwise=("last_hidden_state",),
            grad=True,
            lod=slice(None),
        ),
        MASK,
    ),
    outputs=(OUT, MAX_INDEX),
    stored=(MAX_INDEX,),
    attributes=(*POOLING, Attribute("is_test", bool, False, "Leave MaxIndex out.")),
    differentiated="Out",
    select=select,
    infer=infer,
    explain=explain,
)
