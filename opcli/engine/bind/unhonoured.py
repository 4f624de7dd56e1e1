"""Refuses inputs that would change the result but are not used."""

from collections.abc import Mapping
from functools import cache

from opcli import ops
from opcli.engine.bind import attributes
from opcli.engine.bind.names import meaning_of
from opcli.engine.bind.tensors import Binding
from opcli.errors import Either, InputError, ignoring
from opcli.ops.attributes import Attribute
from opcli.ops.declare import Operator
from opcli.ops.foreign import FOREIGN, LOGIT_SETTINGS, TIED, is_neutral, logit_changes
from opcli.ops.tensors import Role, Tensor
from opcli.storage.layers import BIAS, biases_of
from opcli.storage.members import Member, answering
from opcli.storage.output import record_of
from opcli.storage.source import Container
from opcli.storage.spelling import normal
from opcli.storage.versions import Version


def _declared(operator: Operator) -> list[Tensor | Attribute]:
    return [*operator.inputs, *operator.attributes]


def _names(declared: Tensor | Attribute) -> set[str]:
    return set(map(normal, (declared.name, *(declared.aliases.also if isinstance(declared, Tensor) else ()))))


@cache
def _honoured(operator: Operator) -> set[str]:
    return {name for each in _declared(operator) for name in _names(each)}


@cache
def _affecting() -> dict[str, Tensor | Attribute]:
    """All that affects a result, by each of its normal names."""
    declared = [each for op in ops.operators() for each in _declared(op) if each.affects_result]
    return {name: each for each in (*declared, *FOREIGN) for name in sorted(_names(each))}


def _refusal(operator: Operator, container: Container, name: str) -> InputError:
    problem = f"{operator.name} does not take it"
    if normal(name) in _honoured(operator):
        problem = f"it would be left behind. Supply it with --with {container.label}"
    elif operator.instead:
        problem += f" ({operator.instead} takes padding)"
    cause = f"{container.label_of(name)} would change the result, and {problem}"
    return InputError(f"{cause}. To run without it, give ", ignoring(name))


def _check_names(binding: Binding, used: set[Member], data_axes: int) -> None:
    request = binding.request
    operator = request.operator
    ignored = [_affecting().get(normal(name)) for name in request.ignore]
    # A tensor that is bound from a dump may have its mask beside it.
    data = binding.members.get(operator.inputs[0].name)
    dump = [data.container] if data and data.container not in binding.containers else []
    for container in (*attributes.lineage(binding.containers), *dump):
        members = [name for name in answering(container, _affecting()) if Member(container, name) not in used]
        for name in (*members, *(name for name in container.attributes() if normal(name) in _affecting())):
            declared = _affecting()[normal(name)]
            if isinstance(declared, Tensor):
                is_bound = container in binding.containers or declared.name in binding.members
            else:
                is_bound = container not in dump or request.flags.get(declared.name) is not None
            if declared in ignored or (is_bound and normal(name) in _honoured(operator)):
                continue
            if isinstance(declared, Attribute) and not record_of(container):
                value = container.value(name) if name in members else container.attribute(name)
                if not is_neutral(declared, value, data_axes):
                    raise _refusal(operator, container, name)
            elif isinstance(declared, Tensor) and name in members:
                raise _refusal(operator, container, name)


def check_bias(binding: Binding, bias: Tensor, table: Member) -> None:
    """Refuse a bias that lies beside a table and would be left behind."""
    for holder, name in biases_of(table, bias.name, binding.files):
        if name not in binding.request.ignore:
            raise InputError(
                f"{holder.label_of(name)} lies beside {bias.bias_of} and looks like its bias, which would be left "
                f"behind. ",
                Either(f"Bind it with --input {bias.name}=SOURCE", f"Name it {bias.name}"),
                ", or give ",
                ignoring(bias.name),
            )


def _check_config(binding: Binding, table: Member) -> Version | None:
    if not (found := table.container.config()):
        return None
    version, config = found
    ignored = set(map(normal, binding.request.ignore))
    for name, value in logit_changes(config):
        if normal(name) not in ignored:
            raise InputError(
                f"{version.path}: {name} is {value}, so the model scales or caps its logits, and "
                f"{binding.request.name} does not. If X or W has the scale in it already, give ",
                ignoring(name),
            )
    return version


def _check_ignored(binding: Binding) -> None:
    """A name that leaves nothing out is probably misspelt."""
    operator = binding.request.operator
    known = {*_affecting(), *map(normal, (*LOGIT_SETTINGS, TIED, *(a.name for a in operator.attributes)))}
    holders = [*attributes.lineage(binding.containers), *(member.container for member in binding.members.values())]
    for name in binding.request.ignore:
        if normal(name) in known or meaning_of(name, binding.known) or BIAS.fullmatch(name):
            continue
        if not any(answering(each, [name]) or name in each.attributes() for each in holders):
            raise InputError(ignoring(name), ": there is no such tensor or attribute")


def check(binding: Binding, members: Mapping[str, Member], used: set[Member], data_axes: int) -> set[Version]:
    """Returns the further files that were read for it."""
    operator = binding.request.operator
    files = set()
    _check_ignored(binding)
    _check_names(binding, used, data_axes)
    for tensor in operator.inputs:
        if tensor.bias_of in members and tensor.name not in members and tensor.name not in binding.left_out:
            check_bias(binding, tensor, members[tensor.bias_of])
        if operator.loss and tensor.name in members and tensor.role in (Role.TABLE, Role.TILED):
            files.add(_check_config(binding, members[tensor.name]))
    return {version for version in files if version}
