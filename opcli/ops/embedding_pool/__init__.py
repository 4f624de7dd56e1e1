"""embedding-pool: a lookup and sequence-pool in one, without the rows that are looked up."""

from dataclasses import replace
from functools import partial

import numpy as np

from opcli.errors import InputError, Option, ignoring
from opcli.host import INT32, Array
from opcli.ops import sequence_pool
from opcli.ops.attributes import Attribute
from opcli.ops.declare import PREFETCH, SPARSE, Operator
from opcli.ops.foreign import neutral_at
from opcli.ops.indices import IndexBlocks
from opcli.ops.job import Block, Job
from opcli.ops.specs import Inferred, Specs
from opcli.ops.tensors import MASK, Aliases, Bounds, Kind, Role, Table, Tensor

OUT, MAX_INDEX = (replace(tensor, shape="B D") for tensor in (sequence_pool.OUT, sequence_pool.MAX_INDEX))


def refuse_padding_from_the_end(job: Job, indices: IndexBlocks) -> None:
    """PyTorch counts a negative padding_idx from the end of W. It refuses negative ids, so one of those settles it."""
    padding = job.attrs["padding_idx"]
    from_the_end = job.plan["R"] + padding
    is_used = False
    for block in indices():
        if (block["Ids"] == padding).any():
            return
        is_used = is_used or bool(((block["Ids"] == from_the_end) & (block.get("Mask", 1) != 0)).any())
    if is_used:
        raise InputError(
            f"padding_idx is {padding}, and {job.plan.inputs['Ids'].label} holds {from_the_end} but no {padding}. "
            f"PyTorch would leave the id {from_the_end} out: for that, give ",
            Option("padding_idx", from_the_end),
            f". To leave out only {padding}, give a Mask in its place",
        )


def infer(specs: Specs) -> Inferred:
    pooltype = specs.attrs["pooltype"]
    if "Weights" in specs and pooltype != "SUM":
        raise InputError(
            f"{specs.inputs['Weights'].label} weighs the terms of a sum, but pooltype is {pooltype}. Give ",
            Option("pooltype", "SUM"),
            ", or ",
            ignoring("Weights"),
        )
    # FIRST and LAST read one id a sequence, and the census checks the others.
    has_census = "Mask" in specs or specs.attrs["padding_idx"] is not None or pooltype in ("FIRST", "LAST")
    inferred = sequence_pool.pooling(specs, ("Ids", "Mask") if has_census else ())
    if -specs["R"] <= (specs.attrs["padding_idx"] or 0) < 0 and not specs.compat:
        inferred = inferred._replace(screen=refuse_padding_from_the_end)
    if not specs.grad:
        return inferred
    routed = 0 if pooltype in sequence_pool.ROOTS else specs["D"] * specs.dtype.itemsize
    fits_a_key = specs["R"] < 2**31 and specs.row_type == INT32  # of 64 bits, which holds a row of W and one of Ids
    return inferred._replace(
        unread=[] if "Weights" in specs else ["W"], scratch=48 + routed, finds_rows=fits_a_key and specs.has_rows
    )


def table_rows(job: Job, block: Block) -> Array:
    ids = block["Ids"]
    padding = job.attrs["padding_idx"]
    ids = np.where(block["Mask"] != 0, ids, -1) if "Mask" in block else ids
    return ids if padding is None else ids[ids != padding]


TABLE = Tensor(
    "W", "R D", "the embeddings", role=Role.TABLE, grad=True, table=Table(table_rows, sparse=True, sharded=True)
)
WEIGHTS = Tensor(
    "Weights",
    "N 1",
    "a weight for each id, for SUM",
    optional=True,
    aliases=Aliases(("per_sample_weights",)),
    grad=True,
    affects_result=True,
)
OPERATOR = Operator(
    name="embedding-pool",
    summary="Look ids up in a table, and reduce each sequence of them to one row.",
    formula="""\
Out = sequence-pool(W[Ids]), with each row times its weight if there are Weights
An id that equals padding_idx, or whose Mask is 0, is left out.""",
    inputs=(
        Tensor(
            "Ids",
            "N 1",
            "rows of W, with offsets Ids@LOD0, ...",
            Kind.INDEX,
            aliases=Aliases(otherwise=("input_ids",)),
            bounds=Bounds("R", exempt="padding_idx"),
            lod=slice(None),
        ),
        TABLE,
        WEIGHTS,
        MASK,
    ),
    outputs=(OUT, MAX_INDEX, sequence_pool.NORM),
    stored=(MAX_INDEX,),
    attributes=(
        *sequence_pool.POOLING,
        Attribute("padding_idx", int, None, "An id that is left out.", affects_result=True),
        SPARSE,
        *PREFETCH,
    ),
    mirrored=sequence_pool.MIRRORED | {"max_norm": neutral_at(0.0), "scale_grad_by_freq": neutral_at(False)},
    differentiated="Out",
    select=partial(sequence_pool.select, (TABLE, WEIGHTS)),
    infer=infer,
    explain=sequence_pool.explain,
)
