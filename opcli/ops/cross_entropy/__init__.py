"""cross-entropy: the loss of given probabilities at a hard label."""

from opcli.errors import InputError
from opcli.ops.declare import Kind, Operator, Tensor
from opcli.ops.job import Block, Job, entry

MOST_PROBABLE = 1.01  # leaves room for the rounding of a 16-bit softmax


def plan(job: Job) -> None:
    job.picks["X"] = job.picks["X@GRAD"] = 1


def explain(job: Job, block: Block, row: int) -> None:
    raise InputError(
        f"{entry(job, block, 'X', row, int(block['Label'][row, 0]))}, which is not a probability. "
        "These look like logits: apply a softmax first, or run softmax-cross-entropy"
    )


OPERATOR = Operator(
    name="cross-entropy",
    aliases=("onehot-cross-entropy",),
    summary="The negative logarithm of each row's probability at its label.",
    formula="""\
Y[i]                = −tol(log X[i, Label[i]])
X@GRAD[i, Label[i]] = −tol(Y@GRAD[i] / X[i, Label[i]]), and 0 elsewhere""",
    inputs=(
        Tensor("X", "N K", "probabilities", grad=True, positive=True),
        Tensor("Label", "N 1", "the true class", Kind.INDEX, also=("Labels",), below="K"),
    ),
    outputs=(Tensor("Y", "N 1", "the loss"),),
    differentiated="Y",
    loss="Y",
    plan=plan,
    explain=explain,
)
