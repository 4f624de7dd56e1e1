"""sequence-pool: one row for each sequence of a LoD tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opcli.errors import InputError, Option
from opcli.host import Array
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Changes, Operator
from opcli.ops.foreign import IsNeutral
from opcli.ops.job import Block, Job, refuse_first
from opcli.ops.plan import Plan
from opcli.ops.specs import A_ROW_EACH_SEQUENCE, Inferred, Node, Specs
from opcli.ops.tensors import MASK, Aliases, Kind, Numerics, Role, Tensor

ROOTS = {"SUM": 0, "SQRT": 1, "AVERAGE": 2}  # the power of √length that divides the sum
POOLTYPES = {name: name for name in ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")} | {"MEAN": "AVERAGE"}
POOLING = (
    Attribute("pooltype", str, "AVERAGE", "How a sequence is reduced.", POOLTYPES),
    Attribute("pad_value", float, 0.0, "The result for an empty sequence."),
    Attribute("normalize", bool, False, "Divide each row of Out by its length.", affects_result=True),
)
OUT = Tensor("Out", "B ...", "the pooled rows", role=Role.SEQUENCE, lod=slice(-1))
MAX_INDEX = Tensor("MaxIndex", "B ...", "for MAX, the row of each maximum", Kind.INTEGER, Role.SEQUENCE, optional=True)
NORM = Tensor(
    "Norm", "B 1", "with normalize, each row's length before it", role=Role.SEQUENCE, optional=True, on_request=True
)
ROWS = Tensor(
    "X",
    "N ...",
    "the rows, with offsets X@LOD0, X@LOD1, ...",
    aliases=Aliases(otherwise=("last_hidden_state",)),
    grad=True,
    lod=slice(None),
)
CENSUS = Tensor("Census", "B 3", "the rows that count: how many, the first and the last", Kind.INDEX, Role.SEQUENCE)


def _pools_alike(value: Any, attrs: Mapping[str, Any]) -> bool:
    """A word that is no way to pool, as in mode="train", means something else."""
    pooltypes = POOLTYPES | {"CLS": "FIRST", "LASTTOKEN": "LAST", "SQRTN": "SQRT"}
    return bool(pooltypes.get(str(value).upper(), attrs["pooltype"]) == attrs["pooltype"])


MIRRORED: dict[str, IsNeutral] = dict.fromkeys(("mode", "combiner", "pooling_mode"), _pools_alike)


def select(pooled: Sequence[Tensor], names: frozenset[str], attrs: Mapping[str, Any], given: frozenset[str]) -> Changes:
    """`pooled` are the inputs that the rows come from. A norm is singular where they are 0."""
    if "MaxIndex" in names and "pooltype" not in given:
        raise InputError(
            "MaxIndex is there, so this looks like a dump of MAX, but no pooltype is given. Give ",
            Option("pooltype", "MAX"),
            ", or another type to leave MaxIndex aside",
        )
    changes = {each.name: replace(each, numerics=Numerics(saturates=False)) for each in pooled if attrs["normalize"]}
    return changes if attrs["pooltype"] == "MAX" else {**changes, "MaxIndex": None}


def merge(plan: Plan, pieces: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Each piece of a sum has been divided by the whole sequence's length already."""
    pooltype = plan.attrs["pooltype"]
    stacked = {name: np.stack([piece[name] for piece in pieces]) for name in pieces[0]}
    if pooltype in ROOTS:
        with np.errstate(all="ignore"):
            return {"Out": stacked["Out"].sum(0, np.float64).astype(plan.dtype)}
    if pooltype == "MAX":
        winners = stacked["Out"].argmax(0, keepdims=True)  # the first NaN, or else the first maximum
        return {name: np.take_along_axis(values, winners, 0)[0] for name, values in stacked.items()}
    return dict(pieces[0 if pooltype == "FIRST" else -1])


def pooling(specs: Specs, counted_from: tuple[str, ...]) -> Inferred:
    """A census is taken if there are inputs to take it from. A forward sum counts its rows as it goes."""
    is_max = specs.attrs["pooltype"] == "MAX"
    normalizes = specs.attrs["normalize"]
    omitted = (() if is_max else ("MaxIndex",)) + (() if normalizes else ("Norm",))
    if counted_from and specs.attrs["pooltype"] in ROOTS and not specs.grad:
        return Inferred(omitted=omitted, checks_offsets=True)
    return Inferred(
        dtypes={"MaxIndex": specs.row_type},
        omitted=omitted,
        before=(Node("Census", counted_from, (CENSUS.name,)),) if counted_from else (),
        temporaries=(CENSUS,) if counted_from else (),
        needs=(("MaxIndex",) if is_max else ()) + (("Out", "Norm") if normalizes else ()),
        checks_offsets=specs.attrs["pooltype"] in ROOTS or (is_max and not specs.grad),
        merge=None if normalizes else merge,
    )


def infer(specs: Specs) -> Inferred:
    inferred = pooling(specs, ("Mask",) if "Mask" in specs else ())
    picked = {"MAX": ["X@GRAD"], "FIRST": ["X", "X@GRAD"], "LAST": ["X", "X@GRAD"]}.get(specs.attrs["pooltype"], [])
    return inferred._replace(
        picks=dict.fromkeys(picked, A_ROW_EACH_SEQUENCE),
        unread=["X"] if specs.grad else [],
        omitted=["MaxIndex", *inferred.omitted] if specs.attrs["is_test"] else inferred.omitted,
    )


def explain(job: Job, block: Block, sequence: int) -> None:
    index = block["MaxIndex"]
    begins = block.offsets[:-1, None]
    ends = block.offsets[1:, None]
    empty = block["Census"][:, :1] == 0 if "Census" in block else begins == ends
    bad = np.where(empty, index != -1, (index < begins) | (index >= ends))
    for s in np.flatnonzero(bad.any(1))[:1].tolist():
        inside = "is empty, so it must be -1" if empty[s, 0] else f"holds rows {begins[s, 0]} to {int(ends[s, 0]) - 1}"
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
With normalize, each row of Out is divided by max(its length, 1e-12).
With X [B, T, ...] and Mask [B, T], each sequence is its rows whose entry is 1.""",
    inputs=(ROWS, MASK),
    outputs=(OUT, MAX_INDEX, NORM),
    stored=(MAX_INDEX,),
    attributes=(*POOLING, Attribute("is_test", bool, False, "Leave MaxIndex out.")),
    mirrored=MIRRORED,
    differentiated="Out",
    select=partial(select, (ROWS,)),
    infer=infer,
    explain=explain,
)
