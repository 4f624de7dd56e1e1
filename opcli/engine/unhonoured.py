"""Refuses a job beside which something lies that would change its result, and that the run would drop."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from opcli import ops
from opcli.engine import attributes
from opcli.engine.bind import Binding
from opcli.engine.names import Member, answering, meaning_of
from opcli.errors import InputError
from opcli.ops.declare import Attribute, Operator, Role, Tensor
from opcli.storage.output import record_of
from opcli.storage.source import Container
from opcli.storage.spelling import normal
from opcli.storage.versions import Version

AXIS = Attribute("axis", int, -1, "")
# What other libraries take and no operator here does. The operators' own `decisive` declarations join these.
FOREIGN: tuple[Tensor | Attribute, ...] = (
    AXIS,
    Attribute("label_smoothing", float, 0.0, ""),
    Attribute("use_softmax", bool, True, ""),
    Tensor("SampleWeights", "", "", also=("sample_weight", "loss_weights", "loss_weight")),
    Tensor("ClassWeights", "", "", also=("class_weight",)),
    Tensor("LossMask", "", "", also=("padding_mask", "key_padding_mask", "label_mask", "labels_mask")),
)
# The settings of a model's config.json that change its logits, each with the value that does not.
LOGIT_SETTINGS: dict[str, Any] = dict.fromkeys(
    ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"), 0
)
LOGIT_SETTINGS |= dict.fromkeys(
    ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier_scale", "output_multiplier"), 1
)
BIAS = re.compile(r"(|.*[._/])(?:b|bias|biases|b_?\d+|bias_?\d+)(?::0)?(?:\.npy)?|(.*)bias", re.IGNORECASE)
WEIGHT = re.compile(r"(|.*[._/])(?:w|weight|weights|kernel|gamma|scale|w_?\d+)(?::0)?(?:\.npy)?", re.IGNORECASE)


def _declared(operator: Operator) -> list[Tensor | Attribute]:
    return [*operator.inputs, *operator.attributes]


@cache
def _decisive() -> dict[str, Tensor | Attribute]:
    """By each normal name."""
    declared = [each for op in ops.operators() for each in _declared(op) if each.decisive]
    return {normal(name): each for each in (*declared, *FOREIGN) for name in (each.name, *getattr(each, "also", ()))}


def _is_neutral(attribute: Attribute, value: Any, data_axes: int) -> bool:
    try:
        return attributes.parse(attribute, value, "") in (attribute.default, *[data_axes - 1] * (attribute is AXIS))
    except InputError:
        return False


def _is_ignored(binding: Binding, name: str) -> bool:
    spellings = set(map(normal, binding.request.ignore))
    return normal(name) in spellings or any(
        _decisive().get(each) is _decisive().get(normal(name), 0) for each in spellings
    )


def _check_names(binding: Binding, used: set[Member], data_axes: int) -> None:
    operator = binding.request.operator
    honoured = {normal(name) for each in _declared(operator) for name in (each.name, *getattr(each, "also", ()))}
    # A tensor that is bound from a dump may have its mask beside it.
    data = binding.members.get(operator.inputs[0].name)
    dump = [data.container] if data and data.container not in binding.containers else []
    for container in (*attributes.lineage(binding.containers), *dump):
        is_searched = container in binding.containers
        members = [name for key in _decisive() for name in container.spellings().get(key, ())]
        settings = (
            [] if record_of(container) else [name for name in container.attributes() if normal(name) in _decisive()]
        )
        for name in (*members, *settings):
            declared, is_member = _decisive()[normal(name)], name in members
            if (
                _is_ignored(binding, name)
                or Member(container, name) in used
                or (is_member and container.is_group(name))
            ):
                continue
            if isinstance(declared, Attribute):
                if (
                    normal(name) in honoured
                    and (container not in dump or binding.request.flags.get(declared.name) is not None)
                ) or record_of(container):
                    continue
                if _is_neutral(declared, container.value(name) if is_member else container.attribute(name), data_axes):
                    continue
            elif not is_member or (normal(name) in honoured and (is_searched or declared.name in binding.members)):
                continue
            problem = f"{operator.name} does not take it" + (
                f" ({operator.instead} takes padding)" if operator.instead else ""
            )
            if normal(name) in honoured:
                problem = f"it would be left behind. Supply it with --with {container.label}"
            raise InputError(
                f"{container.label_of(name)} would change the result, and {problem}. To run "
                f"without it, give --ignore {name}"
            )


def _neighbours(binding: Binding, table: Member) -> Iterator[tuple[Container, str, str]]:
    """The tensors that may belong to the same model: their container, their name there, and their path."""
    container, folder = table.container, None
    if container.single and container.version:
        folder = binding.files.neighbours(container.version.path)
    elif container.parent:
        for name in container.parent.names():
            if container.parent.is_group(name) and (group := container.parent.group(name)) is not container:
                yield from ((group, member, f"{name}/{member}") for member in group.tensors())
    for holder in filter(None, (container, folder)):
        yield from ((holder, member, member) for member in holder.tensors())


def check_bias(binding: Binding, bias: Tensor, table: Member) -> None:
    """Refuse a vector of the table's height that is named like a bias, unless another layer's weight owns it."""
    shape, neighbours = table.source.shape, list(_neighbours(binding, table))
    own = WEIGHT.fullmatch(table.name)
    weights = {
        found[1].lower(): Member(holder, name) for holder, name, path in neighbours if (found := WEIGHT.fullmatch(path))
    }
    for holder, name, path in neighbours:
        if not (found := BIAS.fullmatch(path)) or name in binding.request.ignore:
            continue
        stem = (found[1] if found[1] is not None else found[2]).lower()
        is_own = bool(own and own[1].lower() == stem) or normal(path) == normal(bias.name)
        if table.container.single and holder is not table.container and not is_own:
            continue  # a folder may hold anything
        try:
            fits = holder.tensor(name).shape in ((shape[0],), (shape[0], 1), (1, shape[0]))
            # A head whose weight is a copy of the embedding has the table's shape.
            is_tied = (
                stem in weights
                and weights[stem].source.shape == shape
                and re.search("head|decoder|output", stem)
                and shape[0] != shape[-1]
                and "emb" in table.name.lower() + "emb" * ("wte" in table.name)
            )
        except (InputError, IndexError):
            fits = is_tied = is_own
        if (fits and (is_own or stem not in weights or is_tied)) or normal(path) == normal(bias.name):
            raise InputError(
                f"{holder.label_of(name)} lies beside {bias.bias_of} and looks like its bias, which would be left "
                f"behind. Bind it with --input {bias.name}=SOURCE, or give --ignore {bias.name}"
            )


def _check_config(binding: Binding, table: Member) -> Version | None:
    if not (found := table.container.config()):
        return None
    version, config = found
    ignored, text = set(map(normal, binding.request.ignore)), config.get("text_config")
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
                f"{binding.request.name} does not. If X or W has the scale in it already, give --ignore {name}"
            )
    return version


def _check_ignored(binding: Binding) -> None:
    """A name that leaves nothing out is probably misspelt."""
    operator = binding.request.operator
    known = {
        *_decisive(),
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
            raise InputError(f"--ignore {name}: there is no such tensor or attribute")


def check(binding: Binding, members: Mapping[str, Member], used: set[Member], data_axes: int) -> set[Version]:
    """Returns the further files that were read for it."""
    operator, files = binding.request.operator, set()
    _check_ignored(binding)
    _check_names(binding, used, data_axes)
    for tensor in operator.inputs:
        if tensor.bias_of in members and tensor.name not in members and tensor.name not in binding.left_out:
            check_bias(binding, tensor, members[tensor.bias_of])
        if operator.loss and tensor.name in members and tensor.role in (Role.TABLE, Role.TILED):
            files.add(_check_config(binding, members[tensor.name]))
    return {version for version in files if version}
