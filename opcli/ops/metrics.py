"""What both softmax losses declare alike, so that they give accuracy and entropy too."""

from dataclasses import replace

from opcli.errors import InputError, Option
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Mean
from opcli.ops.losses import PADDING, add_pieces
from opcli.ops.plan import Plan
from opcli.ops.specs import Inferred, Node, Specs
from opcli.ops.tensors import Kind, Role, Tensor

METRICS = Attribute("metrics", bool, False, "Add accuracy and entropy to the forward results.", from_files=False)
PREDICTION = Tensor("Prediction", "N 1", "the first largest class", Kind.INDEX, optional=True, on_request=True)
RANK = replace(PREDICTION, name="Rank", help="the classes that come before the label")
ENTROPY = Tensor("Entropy", "N 1", "the softmax's entropy", optional=True, on_request=True)
LOG_SUM_EXP = replace(ENTROPY, name="LogSumExp", help="the logarithm of the softmax's divisor")
CORRECT = replace(PREDICTION, name="SequenceCorrect", shape="B 1", help="its rows of rank 0", role=Role.SEQUENCE)
BY_ROW = PREDICTION.name, RANK.name, ENTROPY.name, LOG_SUM_EXP.name
OUTPUTS = PREDICTION, RANK, ENTROPY, LOG_SUM_EXP, CORRECT
MEANS = (
    Mean("top1", RANK.name, lambda ranks: ranks == 0),
    Mean("top5", RANK.name, lambda ranks: (ranks >= 0) & (ranks < 5)),
    Mean("entropy", ENTROPY.name),
)


def has_metrics(plan: Plan) -> bool:
    return any(tensor.name in plan.outputs for tensor in OUTPUTS)


def with_metrics(inferred: Inferred, specs: Specs, has_one_label: bool = True) -> Inferred:
    names = [tensor.name for tensor in OUTPUTS]
    if specs.attrs[METRICS.name] and not has_one_label:
        raise InputError(Option(METRICS.name), " needs one hard label for each row")
    has_sequences = specs.levels > 0 or specs.axes == 2
    return inferred._replace(
        omitted=names if not has_one_label else () if has_sequences else (CORRECT.name,),
        added=names if specs.attrs[METRICS.name] else (),
        after=(*inferred.after, Node("SequenceCorrect", (RANK.name,), (CORRECT.name,), PADDING, add_pieces)),
    )
