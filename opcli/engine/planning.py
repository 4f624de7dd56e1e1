"""From specs to a plan. Nothing here reads data."""

import math
from collections.abc import Mapping

from opcli.engine.convert import FLOAT32, FLOAT64, INT32, INT64
from opcli.engine.request import Request
from opcli.engine.shapes import ROWS, SEQUENCES, Shapes
from opcli.errors import MissingAttribute
from opcli.host import DType, is_float, native
from opcli.ops.declare import GRAD, SPARSE, Kind, Role, Tensor
from opcli.ops.losses import SEQUENCE_LOSS, SEQUENCE_ROWS, SHIFT
from opcli.ops.plan import Plan, Slot, Specs, Step, agreed


def _type_for(tensor: Tensor, given: DType, computed: DType) -> DType:
    """Kernels take 16-bit floats, int32 and a mask's truth values as they are stored."""
    given = native(given)
    if tensor.kind is Kind.FLOAT:
        return given if computed == FLOAT32 and is_float(given) and given.itemsize == 2 else computed
    if tensor.kind is Kind.MASK and given.kind == "b":
        return given
    return INT32 if given == INT32 else INT64


def _shift(specs: Specs, axes: int) -> bool:
    if specs.attrs[SHIFT.name] is None and axes == 2 and not specs.compat:
        raise MissingAttribute(
            "labels [B, T] do not tell whether they are shifted already. Give --shift to score each row against the "
            "next label, as for a causal language model's own input ids, or else --no-shift",
            SHIFT.name,
        )
    return bool(specs.attrs[SHIFT.name])


def make_plan(request: Request, tensors: Mapping[str, Tensor], specs: Specs, shapes: Shapes, levels: int) -> Plan:
    operator, axes = request.operator, len(shapes.lead)
    inferred = operator.infer(specs)
    attrs, omitted = {**specs.attrs, **inferred.attrs}, {*inferred.omitted, *request.unwanted}
    shapes = shapes._replace(sizes=agreed(specs.sizes, inferred.sizes))
    by_sequence, types = operator.pools, {SEQUENCE_LOSS.name: FLOAT64, **inferred.dtypes}
    if operator.loss:
        attrs[SHIFT.name] = _shift(specs, axes)
        has_sequences = not request.grad and bool(levels or axes == 2)
        omitted |= set() if has_sequences else {SEQUENCE_LOSS.name, SEQUENCE_ROWS.name}
        by_sequence = has_sequences or attrs[SHIFT.name]
    omitted |= {tensor.name + GRAD for tensor in operator.inputs if tensor.optional and tensor.name not in specs}

    def slot(tensor: Tensor) -> Slot:
        given = specs.inputs.get(tensor.name)
        shape = shapes.tail(tensor) if tensor.shape != "*" else given.shape if given else (2,)
        dtype = types.get(tensor.name, specs.dtype if tensor.kind is Kind.FLOAT else INT64)
        width = math.prod(shape if tensor.role in (Role.ROW, Role.SEQUENCE) else shape[1:])
        label, dtype = (given.label, _type_for(tensor, given.dtype, specs.dtype)) if given else (tensor.name, dtype)
        return Slot(tensor, label, shape, width, dtype, inferred.picks.get(tensor.name, 0))

    inputs = {name: slot(tensors[name]) for name in specs.inputs}
    inputs |= {operator.incoming.name: slot(operator.incoming)} if request.grad_ones else {}
    steps, earlier = [], dict[str, Slot]()
    for name, reads, writes in inferred.preludes:
        known = inputs | earlier
        steps.append(
            Step(name, {each: known[each] for each in reads if each in known}, {t.name: slot(t) for t in writes})
        )
        earlier[writes[-1].name] = slot(writes[-1])
    outputs = {tensor.name: slot(tensor) for tensor in operator.writes(request.grad) if tensor.name not in omitted}
    read = {name: each for name, each in inputs.items() if name not in inferred.unread} | earlier
    return Plan(
        name=operator.name,
        grad=request.grad,
        compat=specs.compat,
        attrs=attrs,
        sizes={symbol: size for symbol, size in shapes.sizes.items() if symbol not in (ROWS, SEQUENCES)},
        dtype=specs.dtype,
        inputs=inputs,
        axes=axes,
        levels=levels,
        by_sequence=by_sequence,
        steps=(*steps, Step("Gradient" if request.grad else "Forward", read, outputs)),
        sparse=operator.sparse + GRAD if operator.sparse + GRAD in outputs and attrs[SPARSE.name] else "",
        scratch=inferred.scratch,
        derived=tuple(a.name for a in operator.attributes if a.derive and a.name not in inferred.unread),
    )
