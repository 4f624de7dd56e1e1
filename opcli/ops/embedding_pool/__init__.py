"""embedding-pool: a lookup and sequence-pool in one, without the rows that are looked up."""

from dataclasses import replace

import numpy as np

from opcli.errors import InputError
from opcli.host import Array
from opcli.ops import sequence_pool
from opcli.ops.declare import MASK, PREFETCH, SPARSE, Attribute, Kind, Operator, Role, Tensor
from opcli.ops.job import Block, Job
from opcli.ops.plan import Inferred, Specs

OUT, MAX_INDEX = (replace(tensor, shape="B D") for tensor in (sequence_pool.OUT, sequence_pool.MAX_INDEX))


def infer(specs: Specs) -> Inferred:
    pooltype = specs.attrs["pooltype"]
    if "Weights" in specs and pooltype != "SUM":
        raise InputError(
            f"{specs.inputs['Weights'].label} weighs the terms of a sum, but pooltype is {pooltype}. "
            "Give --pooltype SUM, or --ignore Weights"
        )
    # FIRST and LAST read one id a sequence, and the census checks the others.
    has_census = "Mask" in specs or specs.attrs["padding_idx"] is not None or pooltype in ("FIRST", "LAST")
    inferred = sequence_pool.pooling(specs, ("Ids", "Mask") * has_census, ("Ids", "W", "Mask"), (OUT, MAX_INDEX))
    routed = specs["D"] * specs.dtype.itemsize * (pooltype not in sequence_pool.ROOTS)
    return inferred._replace(unread=["W"] * (specs.grad and "Weights" not in specs), scratch=(40 + routed) * specs.grad)


def table_rows(job: Job, block: Block) -> Array:
    ids, padding = block["Ids"], job.attrs["padding_idx"]
    ids = np.where(block["Mask"] != 0, ids, -1) if "Mask" in block else ids
    return ids if padding is None else ids[ids != padding]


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
            otherwise=("input_ids",),
            below="R",
            spared="padding_idx",
            lod=slice(None),
        ),
        Tensor("W", "R D", "the embeddings", role=Role.TABLE, grad=True, sharded=True),
        Tensor(
            "Weights",
            "N 1",
            "a weight for each id, for SUM",
            optional=True,
            also=("per_sample_weights",),
            grad=True,
            decisive=True,
        ),
        MASK,
    ),
    outputs=(OUT, MAX_INDEX),
    stored=(MAX_INDEX,),
    attributes=(
        *sequence_pool.POOLING,
        Attribute("padding_idx", int, None, "An id that is left out."),
        SPARSE,
        *PREFETCH,
    ),
    differentiated="Out",
    sparse="W",
    select=sequence_pool.select,
    infer=infer,
    table_rows=table_rows,
    explain=sequence_pool.explain,
)
