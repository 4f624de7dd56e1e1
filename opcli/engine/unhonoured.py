"""Refuses a job beside which something lies that would change its result, and that the run would drop."""

import math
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


def _shape(member: Member) -> tuple[int, ...] | None:
    try:
        return member.source.shape
    except InputError:
        return None


class Layers:
    """The biases among some tensors, sorted so that those of a given table are found without a search."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        """`members` are by their paths."""
        weights = {found[1].lower(): member for path, member in members.items() if (found := WEIGHT.fullmatch(path))}
        self.by_stem: dict[str, list[Member]] = {}
        self.orphans: dict[int, dict[str, Member]] = {}
        """Those without a weight, by their length and their name."""
        self.of_heads: dict[tuple[int, ...], dict[str, Member]] = {}
        """Those of output layers, by the shape of the layer's weight and their name."""
        for path, member in members.items():
            if not (found := BIAS.fullmatch(path)):
                continue
            stem = (found[1] if found[1] is not None else found[2]).lower()
            self.by_stem.setdefault(stem, []).append(member)
            if stem not in weights:
                self.orphans.setdefault(_length(member), {}).setdefault(member.name, member)
            elif re.search("head|decoder|output", stem):
                shape = _shape(weights[stem]) or ()
                if shape[:1] == (_length(member),) and shape[0] != shape[-1]:
                    self.of_heads.setdefault(shape, {}).setdefault(member.name, member)


def _length(member: Member) -> int:
    """Of a vector, a row or a column. Anything else gives −1."""
    shape = _shape(member) or ()
    return math.prod(shape) if len(shape) == 1 or (len(shape) == 2 and 1 in shape) else -1


def _layers_in(container: Container) -> Layers:
    if "own" not in container.derived:
        container.derived["own"] = Layers({name: Member(container, name) for name in container.tensors()})
    return container.derived["own"]


def _layers_below(container: Container) -> Layers:
    if "below" not in container.derived:
        groups = {name: container.group(name) for name in container.names() if container.is_group(name)}
        members = {f"{name}/{each}": Member(group, each) for name, group in groups.items() for each in group.tensors()}
        container.derived["below"] = Layers(members)
    return container.derived["below"]


def _biases_of(binding: Binding, bias: Tensor, table: Member) -> Iterator[Member]:
    """The vectors of the table's height that are named like a bias, unless another layer's weight owns them."""
    container, shape = table.container, table.source.shape
    weight = WEIGHT.fullmatch(table.name)
    folder = binding.files.neighbours(container.version.path) if container.single and container.version else None
    for holder in filter(None, (container, folder)):
        yield from (Member(holder, name) for name in answering(holder, [bias.name]))
        for member in _layers_in(holder).by_stem.get(weight[1].lower(), ()) if weight else ():
            if _shape(member) is None or (_length(member),) == shape[:1]:
                yield member
    if container.single or not shape:  # a folder may hold anything
        return
    for layers in (_layers_in(container), *([_layers_below(container.parent)] if container.parent else [])):
        yield from layers.orphans.get(shape[0], {}).values()
        if "emb" in table.name.lower() or "wte" in table.name:  # a head may be a copy of the embedding
            yield from layers.of_heads.get(shape, {}).values()


def check_bias(binding: Binding, bias: Tensor, table: Member) -> None:
    for holder, name in _biases_of(binding, bias, table):
        if name not in binding.request.ignore:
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
