"""An operator for the tests, with two gathered tables and two tiled ones."""

from opcli.ops.declare import Operator
from opcli.ops.tensors import Bounds, Kind, Role, Table, Tensor


def rows_of_a(job, block):
    return block["I"]


def rows_of_b(job, block):
    return block["J"]


OPERATOR = Operator(
    name="four-tables",
    summary="Two lookups and a bilinear form.",
    formula="Out[i] = X[i]·A[I[i]] + Y[i]·B[J[i]] + Σ (X[i]·U[k])·(Y[i]·V[k])",
    inputs=(
        Tensor("X", "N D", "rows"),
        Tensor("Y", "N E", "rows"),
        Tensor("I", "N 1", "rows of A", Kind.INDEX, bounds=Bounds("P")),
        Tensor("J", "N 1", "rows of B", Kind.INDEX, bounds=Bounds("Q")),
        Tensor("A", "P D", "a table", role=Role.TABLE, grad=True, table=Table(rows_of_a)),
        Tensor("B", "Q E", "a table", role=Role.TABLE, grad=True, table=Table(rows_of_b)),
        Tensor("U", "K D", "a table", role=Role.TILED, grad=True),
        Tensor("V", "K E", "a table", role=Role.TILED, grad=True),
    ),
    outputs=(Tensor("Out", "N 1", "the result"),),
    differentiated="Out",
)
