"""`compile_program`, a pure function from an operator, its inputs' specs and the options to a program."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opcli.engine.plan.program import ROW, SEQUENCE, Program, size_class
from opcli.engine.plan.shapes import ROWS, SEQUENCES, Shapes, fit, leading_axes
from opcli.errors import InputError, ignoring
from opcli.host import FLOAT32, FLOAT64, INT32, INT64, DType, is_float, native
from opcli.ops import find
from opcli.ops.declare import SPARSE, Operator
from opcli.ops.indices import refuse_one_hot
from opcli.ops.plan import Slot
from opcli.ops.specs import NOTHING, Inferred, Node, Size, Spec, Specs, agreed
from opcli.ops.tensors import GRAD, Kind, Role, Tensor


class Options(NamedTuple):
    attrs: Mapping[str, Any]
    """The value of every attribute."""
    given: frozenset[str] = frozenset()
    """The attributes that do not have their default."""
    grad: bool = False
    grad_ones: bool = False
    compat: bool = False
    outputs: tuple[str, ...] | None = None
    also: tuple[str, ...] = ()
    narrows: bool = False
    packed_axes: int = 0
    """If the LoD cuts packed rows into documents, the leading axes that it runs over."""
    class_axis: int | None = None
    """As in a `Plan`. The inputs' specs have that axis last."""


def declarations(operator: Operator, names: Iterable[str], options: Options) -> dict[str, Tensor]:
    """The tensors that a job reads, given the names of those that are there."""
    there = frozenset(names)
    changes = dict(operator.select(there, options.attrs, options.given))
    if options.grad_ones:
        changes[operator.incoming.name] = None
    for tensor in operator.stored if options.grad else ():
        if tensor.name in (options.outputs or ()) and changes.get(tensor.name, tensor):
            if tensor.name in there and tensor.kind is not Kind.FLOAT and tensor.shape != "*":
                problem = f"{tensor.name} is named as a result, and the gradient would use the stored one. Give "
                raise InputError(problem, ignoring(tensor.name))
            changes[tensor.name] = None
    return {each.name: chosen for each in operator.reads(options.grad) if (chosen := changes.get(each.name, each))}


def _float_type(operator: Operator, tensors: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> DType:
    floats = [name for name in specs if tensors[name].kind is Kind.FLOAT]
    forward = [tensor.name for tensor in operator.inputs if tensor.name in floats]
    dtypes = [specs[name].dtype for name in forward or floats]
    return FLOAT32 if all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes) else FLOAT64


def _input_type(tensor: Tensor, stored: DType, computed: DType) -> DType:
    """Kernels take 16-bit floats, int32 and a mask's truth values as they are stored."""
    stored = native(stored)
    if tensor.kind is Kind.FLOAT:
        return stored if computed == FLOAT32 and is_float(stored) and stored.itemsize == 2 else computed
    return stored if stored == INT32 or (tensor.kind is Kind.MASK and stored.kind == "b") else INT64


def _slot(tensor: Tensor, specs: Specs, shapes: Shapes, inferred: Inferred, spec: Spec | None = None) -> Slot:
    shape = shapes.tail(tensor) if tensor.shape != "*" else spec.shape if spec else (2,)
    if tensor.like_labels and specs.compat and len(specs.inputs[find(specs.operator)[0].label].shape) == specs.axes:
        shape = ()
    own_type = inferred.dtypes.get(tensor.name, specs.dtype if tensor.kind is Kind.FLOAT else INT64)
    return Slot(
        tensor=tensor,
        label=spec.label if spec else tensor.name,
        shape=shape,
        width=math.prod(shape if tensor.role in (ROW, SEQUENCE) else shape[1:]),
        dtype=_input_type(tensor, spec.dtype, specs.dtype) if spec else own_type,
        picks=inferred.picks.get(tensor.name, 0),
        ahead=tensor.name in inferred.ahead,
    )


def _offered(operator: Operator, specs: Specs, inferred: Inferred) -> list[Tensor]:
    """The results that one direction of the job has."""
    results = [tensor for tensor in operator.writes(specs.grad) if tensor.name not in inferred.omitted]
    return [
        replace(each, on_request=True) if each.name in inferred.on_request else each
        for each in results
        if not (specs.grad and each.optional)
        or each.name.removesuffix(GRAD) in specs
        or each.name in inferred.on_request
    ]


def _main_node(operator: Operator, specs: Specs, inferred: Inferred, writes: Iterable[str]) -> Node:
    given = [tensor.name for tensor in operator.reads(specs.grad) if tensor.name in specs]
    reads = [name for name in given if name not in inferred.unread] + [each.name for each in inferred.temporaries]
    if specs.grad:
        reads += [*inferred.needs, operator.incoming.name]
    return Node("Gradient" if specs.grad else "Forward", tuple(dict.fromkeys(reads)), tuple(writes), "", inferred.merge)


def _nodes(operator: Operator, specs: Specs, inferred: Mapping[bool, Inferred], wanted: list[str]) -> list[Node]:
    """The nodes that the wanted results need, in order. `inferred` is by `grad`."""
    first = inferred[specs.grad]
    needed = set(wanted)
    nodes: list[Node] = []
    for node in reversed(inferred[False].after if False in inferred else ()):
        if writes := tuple(name for name in node.writes if name in needed):
            nodes.insert(0, node._replace(writes=writes))
            needed = needed.difference(writes).union(node.reads)
    if gradients := [tensor.name for tensor in operator.gradients if tensor.name in needed]:
        forward = [tensor.name for tensor in operator.outputs if tensor.name in needed]
        also = forward if set(forward) <= set(first.gives) else []
        nodes.insert(0, _main_node(operator, specs, first, gradients + also))
        needed = needed.difference(also).union(name for name in first.needs if name not in specs)
        if operator.incoming.name not in specs:
            nodes.insert(0, Node("Ones", (), (operator.incoming.name,), "opcli.ops.job"))
    if needed.intersection(tensor.name for tensor in operator.outputs):
        main = (
            [operator.differentiated]
            if operator.differentiated
            else [t.name for t in operator.outputs if not t.optional]
        )
        writes = tuple(tensor.name for tensor in operator.outputs if tensor.name in needed.union(main))
        nodes.insert(0, _main_node(operator, replace(specs, grad=False), inferred[False], writes))
    return [node._replace(reads=tuple(name for name in node.reads if name in specs)) for node in first.before] + nodes


def _wanted(operator: Operator, offered: list[Tensor], options: Options, added: Collection[str]) -> list[str]:
    names = [tensor.name for tensor in offered]
    for name in (name for name in (*(options.outputs or ()), *options.also) if name not in names):
        raise InputError(f"this job of {operator.name} has no {name}. Its results are {', '.join(names)}")
    usual = [tensor for tensor in offered if tensor in operator.outputs] if options.also else offered
    chosen = options.outputs or [tensor.name for tensor in usual if not tensor.on_request]
    return [name for name in names if name in chosen or name in options.also or name in added]


def _screens(operator: Operator, inputs: Mapping[str, Slot], shapes: Shapes, own: Inferred) -> tuple[Any, ...]:
    """Labels with about a column for each class may be one-hot."""
    screens = (own.screen,) if own.screen else ()
    label = inputs.get(operator.label)
    if label is None or not label.tensor.bounds.below or operator.label in own.unread:
        return screens
    classes = shapes.sizes[label.tensor.bounds.below].value
    return (*screens, refuse_one_hot) if label.width == classes >= 2 or 3 <= label.width < classes else screens


def compile_program(
    operator: Operator,
    inputs: Mapping[str, Spec],
    options: Options,
    levels: tuple[int, ...] = (),
    surveyed: Mapping[str, Size] = NOTHING,
) -> Program:
    """`levels` has the sequences of each level of the data's LoD, and `surveyed` the sizes that its data gave."""
    tensors = declarations(operator, inputs, options)
    data = operator.inputs[0].name
    axes = options.packed_axes or leading_axes(operator, inputs, options.attrs, bool(levels))
    known = {}
    if levels or operator.pools:
        known[SEQUENCES] = Size(levels[-1] if levels else inputs[data].shape[0], f"the sequences of {data}")
    shapes = fit(operator, tensors, inputs, axes, known)
    sizes = agreed(shapes.sizes, surveyed)
    lead = (sizes[operator.outputs[0].shape.split()[0]].value,) if shapes.lead is None else shapes.lead
    specs = Specs(
        operator=operator.name,
        grad=options.grad,
        compat=options.compat,
        attrs=options.attrs,
        inputs=inputs,
        sizes={symbol: size for symbol, size in sizes.items() if symbol not in (ROWS, SEQUENCES)},
        dtype=_float_type(operator, tensors, inputs),
        axes=len(lead),
        levels=len(levels),
        has_rows=math.prod(lead) > 0,
        row_type=INT32 if math.prod(lead) < 2**31 else INT64,
    )
    own = operator.infer(specs)
    inferred = {options.grad: own}
    offered = _offered(operator, specs, own)
    names_forward = bool(options.also) or any(tensor.name in (options.outputs or ()) for tensor in operator.outputs)
    if options.grad and (names_forward or any(name not in inputs for name in own.needs)):
        inferred[False] = operator.infer(forward := replace(specs, grad=False))
        offered = _offered(operator, forward, inferred[False]) + offered if names_forward else offered
    wanted = _wanted(operator, offered, options, own.added)
    nodes = _nodes(operator, specs, inferred, wanted)

    shapes = shapes._replace(sizes=agreed(specs.sizes, own.sizes))
    given = {name: _slot(tensors[name], specs, shapes, own, spec) for name, spec in inputs.items()}
    if options.narrows:
        own_types = {name + GRAD: slot.dtype for name, slot in given.items() if slot.tensor.role in (ROW, Role.TABLE)}
        own = own._replace(dtypes={**own.dtypes, **own_types})
    declared = [
        *operator.outputs,
        *own.temporaries,
        *([operator.incoming, *operator.gradients] if options.grad else []),
    ]
    written = {name for node in nodes for name in node.writes}
    slots = given | {each.name: _slot(each, specs, shapes, own) for each in declared if each.name in written}
    attrs = {**options.attrs, **own.attrs}
    counts = math.prod(lead), levels[-1] if levels else math.prod(lead[:-1])
    is_symbolic = ROWS not in surveyed and any(guard.role is ROW for guard in shapes.guards.values())
    main = "Gradient" if options.grad else "Forward"
    return Program(
        name=operator.name,
        grad=options.grad,
        compat=options.compat,
        attrs=attrs,
        sizes=shapes.sizes,
        dtype=specs.dtype,
        inputs=given,
        outputs={name: slots[name] for name in wanted},
        axes=len(lead),
        levels=len(levels),
        class_axis=options.class_axis,
        finds_rows=own.finds_rows,
        nodes=tuple(nodes),
        slots=slots,
        guards=shapes.guards,
        size_classes=tuple(map(size_class, counts + lead if len(lead) > 1 else counts)),
        fixed_lead=None if is_symbolic else lead,
        by_sequence=own.by_sequence or any(slot.tensor.role is SEQUENCE for slot in slots.values()),
        sparse=frozenset(name for name in wanted if slots[name].tensor.table.sparse and attrs[SPARSE.name]),
        derived={each.name: each.derive for each in operator.attributes if each.derive and each.name not in own.unread},
        screens=_screens(operator, given, shapes, own),
        checks_offsets=own.checks_offsets and any(node.name == main for node in nodes),
        is_likelihood=own.is_likelihood,
        scratch=own.scratch,
        most_rows=own.most_rows,
    )
