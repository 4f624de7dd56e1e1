"""Refuses inputs that would change the result but are not used."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from opcli import ops
from opcli.engine.bind import attributes
from opcli.engine.bind.biases import BIAS, check_bias
from opcli.engine.bind.names import Member, answering, meaning_of
from opcli.engine.bind.tensors import Binding
from opcli.errors import InputError, ignoring
from opcli.ops.declare import Attribute, Operator
from opcli.ops.tensors import Aliases, Role, Tensor
from opcli.storage.output import record_of
from opcli.storage.spelling import normal
from opcli.storage.versions import Version

AXIS = Attribute("axis", int, -1, "")
# What other libraries take and no operator here does. The operators' own that affect a result join these.
FOREIGN: tuple[Tensor | Attribute, ...] = (
    AXIS,
    Attribute("label_smoothing", float, 0.0, ""),
    Attribute("use_softmax", bool, True, ""),
    Tensor("SampleWeights", "", "", aliases=Aliases(("sample_weight", "loss_weights", "loss_weight"))),
    Tensor("ClassWeights", "", "", aliases=Aliases(("class_weight",))),
    Tensor("LossMask", "", "", aliases=Aliases(("padding_mask", "key_padding_mask", "label_mask", "labels_mask"))),
)
# The settings of a model's config.json that change its logits, each with the value that does not.
LOGIT_SETTINGS: dict[str, Any] = dict.fromkeys(
    ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"), 0
)
LOGIT_SETTINGS |= dict.fromkeys(
    ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier_scale", "output_multiplier"), 1
)


def _declared(operator: Operator) -> list[Tensor | Attribute]:
    return [*operator.inputs, *operator.attributes]


def _names(declared: Tensor | Attribute) -> set[str]:
    return set(map(normal, (declared.name, *(declared.aliases.also if isinstance(declared, Tensor) else ()))))


@cache
def _affecting() -> dict[str, Tensor | Attribute]:
    """All that affects a result, by each of its normal names."""
    declared = [each for op in ops.operators() for each in _declared(op) if each.affects_result]
    return {name: each for each in (*declared, *FOREIGN) for name in sorted(_names(each))}


def _is_neutral(attribute: Attribute, value: Any, data_axes: int) -> bool:
    try:
        value = attributes.parse(attribute, value, "")
    except InputError:
        return False
    return bool(value == attribute.default or (attribute is AXIS and value == data_axes - 1))


def _check_names(binding: Binding, used: set[Member], data_axes: int) -> None:
    request = binding.request
    operator = binding.request.operator
    honoured = {name for each in _declared(operator) for name in _names(each)}
    ignored = [_affecting().get(normal(name)) for name in request.ignore]
    # A tensor that is bound from a dump may have its mask beside it.
    data = binding.members.get(operator.inputs[0].name)
    dump = [data.container] if data and data.container not in binding.containers else []
    for container in (*attributes.lineage(binding.containers), *dump):
        spelt = (name for key in _affecting() for name in container.spellings().get(key, ()))
        members = [name for name in spelt if not container.is_group(name) and Member(container, name) not in used]
        for name in (*members, *(name for name in container.attributes() if normal(name) in _affecting())):
            declared = _affecting()[normal(name)]
            is_honoured = normal(name) in honoured
            if isinstance(declared, Attribute):
                is_taken = is_honoured and (container not in dump or request.flags.get(declared.name) is not None)
                read = container.value if name in members else container.attribute
                if (
                    declared in ignored
                    or is_taken
                    or record_of(container)
                    or _is_neutral(declared, read(name), data_axes)
                ):
                    continue
            elif (
                declared in ignored
                or name not in members
                or (is_honoured and (container in binding.containers or declared.name in binding.members))
            ):
                continue
            problem = f"{operator.name} does not take it"
            if is_honoured:
                problem = f"it would be left behind. Supply it with --with {container.label}"
            elif operator.instead:
                problem += f" ({operator.instead} takes padding)"
            cause = f"{container.label_of(name)} would change the result, and {problem}"
            raise InputError(f"{cause}. To run without it, give ", ignoring(name))


def _check_config(binding: Binding, table: Member) -> Version | None:
    if not (found := table.container.config()):
        return None
    version, config = found
    ignored = set(map(normal, binding.request.ignore))
    text = config.get("text_config")
    for settings in (config, text if isinstance(text, dict) else {}):
        changing = {
            name: settings[name]
            for name, neutral in LOGIT_SETTINGS.items()
            if settings.get(name) not in (None, neutral)
        }
        if "t5" in str(settings.get("model_type")) and settings.get("tie_word_embeddings", True):
            changing["tie_word_embeddings"] = True  # T5 then scales its hidden states by d_model^-0.5
        for name in (name for name in changing if normal(name) not in ignored):
            raise InputError(
                f"{version.path}: {name} is {changing[name]}, so the model scales or caps its logits, and "
                f"{binding.request.name} does not. If X or W has the scale in it already, give ",
                ignoring(name),
            )
    return version


def _check_ignored(binding: Binding) -> None:
    """A name that leaves nothing out is probably misspelt."""
    operator = binding.request.operator
    known = {
        *_affecting(),
        *map(normal, (*LOGIT_SETTINGS, "tie_word_embeddings", *(a.name for a in operator.attributes))),
    }
    holders = [*attributes.lineage(binding.containers), *(member.container for member in binding.members.values())]
    for name in binding.request.ignore:
        if (
            normal(name) in known
            or meaning_of(name, operator.reads(bool(operator.differentiated)))
            or BIAS.fullmatch(name)
        ):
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
