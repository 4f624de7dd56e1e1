"""softmax-cross-entropy: the loss of logits at one or more hard labels."""

from opcli.ops.declare import Kind, Operator, Tensor
from opcli.ops.job import Job


def plan(job: Job) -> None:
    if job["NT"] == 0 or (job["K"] == 0 and job["N"]):
        raise job.refusal(f"{'Label' if job['NT'] == 0 else 'Logits'} has no columns, so there is no loss")


OPERATOR = Operator(
    name="softmax-cross-entropy",
    summary="The cross-entropy of each row's softmax, from its logits.",
    formula="""\
Loss[i]        = logsumexp(Logits[i]) − mean of Logits[i, Label[i]]
Logits@GRAD[i] = Loss@GRAD[i]·(softmax(Logits[i]) − 1/NT at each label)""",
    inputs=(
        Tensor("Logits", "N K", "a score for every class; else SampledLogits", grad=True),
        Tensor("Label", "N NT", "the true classes; or SampledLabels", Kind.INDEX, also=("Labels",), below="K"),
    ),
    outputs=(Tensor("Loss", "N 1", "the loss"),),
    stand_ins={"Logits": "SampledLogits", "Label": "SampledLabels"},
    differentiated="Loss",
    loss="Loss",
    plan=plan,
)
