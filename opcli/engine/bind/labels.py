"""A loss's labels and masks, as the inputs of a language model give them."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial

import numpy as np

from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.names import Meaning
from opcli.engine.bind.tensors import Binding
from opcli.errors import Either, InputError, ignoring
from opcli.host import Array, widened
from opcli.ops.losses import IGNORE_INDEX, LOSS_MASK, SHIFT
from opcli.ops.tensors import MASK, Kind, Role
from opcli.storage.members import Member
from opcli.storage.offsets import WINDOW
from opcli.storage.source import Source, flat
from opcli.storage.spelling import normal

INPUT_IDS = "input_ids"
SHIFTED = "shift_labels"
ENCODER_MASK = "attention_mask"
DECODER_MASK = "decoder_attention_mask"


class Relation(Enum):
    """What the labels are to the input ids."""

    SAME = "the input ids"
    NEXT = "the input ids, shifted"
    OTHER = "other tokens"


def _size(source: Source) -> int:
    return source.rows * source.width


def _windows(*sources: Source) -> Iterator[tuple[int, list[Array]]]:
    """The same entries of each. Neighbouring windows share one."""
    size = _size(sources[0])
    for start in range(0, size, WINDOW):
        yield start, [widened(np.asarray(flat(each).read(start, min(start + WINDOW + 1, size)))) for each in sources]


def _relation(ignored: int, labels: Source, ids: Source, mask: Source | None = None) -> Relation:
    """Padding may hold anything."""
    if _size(labels) != _size(ids):
        return Relation.OTHER
    masks = [mask] if mask and _size(mask) == _size(ids) else []
    length = max((*ids.shape[-1:], 1))
    is_same = is_next = True
    compared = 0
    for start, (label, token, *live) in _windows(labels, ids, *masks):
        counts = (label != ignored) & (live[0] != 0 if live else True)
        is_same &= bool((label == token)[counts].all())
        has_next = counts[:-1] & (live[0][1:] != 0 if live else True)
        has_next[(length - 1 - start) % length :: length] = False
        is_next &= bool((label[:-1] == token[1:])[has_next].all())
        compared += int(np.count_nonzero(has_next))
    return Relation.SAME if is_same else Relation.NEXT if is_next and compared else Relation.OTHER


def _is_redundant(ignored: int, labels: Source, mask: Source) -> bool:
    """Whether the labels need nothing from a mask that may be the encoder's or theirs."""
    if _size(labels) == _size(mask):
        return all(((label == ignored) | (live != 0)).all() for _, (label, live) in _windows(labels, mask))
    is_one_a_sequence = len(mask.shape) == 2 and _size(labels) == mask.rows
    if is_one_a_sequence or all(live.all() for _, (live,) in _windows(mask)):
        return True
    marks_padding = any((label == ignored).any() for _, (label,) in _windows(labels))
    return marks_padding and labels.shape[: len(mask.shape)] != mask.shape


def _is_cut_short(shifted: Source, labels: Source, data: Source) -> bool:
    """Whether the shifted labels are labels[:, 1:], and so go with other rows than the data's."""
    return _size(shifted) != _size(labels) == math.prod(data.shape[:-1])


def is_named(member: Member | None, *spellings: str) -> bool:
    return member is not None and normal(member.name) in map(normal, spellings)


class Labels:
    """Settles the labels and the masks in a binding. `shift` is then what they tell of that attribute, or None."""

    def __init__(self, binding: Binding, settings: Mapping[str, Setting], kind: str) -> None:
        """`kind` is that of the model, if it is known."""
        self._binding = binding
        self._members = binding.members
        self._operator = operator = binding.request.operator
        self._ignored = settings.get(IGNORE_INDEX.name, Setting(IGNORE_INDEX.default, "")).value
        self._kind = kind
        self._relations: dict[Member, Relation] = {}
        self._are_hard = bool(operator.label) and not (operator.soft_labels and settings[operator.soft_labels].value)
        self.shift = settings[SHIFT.name]
        data = self._members.get(operator.inputs[0].name)
        if data is None:
            return
        self._ids = binding.beside(data, INPUT_IDS)
        self._choose_labels(data)
        self._choose_mask(data)
        self._check_other_dumps()
        if self.shift.value is None and binding.request.model:
            self._ask_the_model(binding.request.model)
        if self.shift.value and is_named(self._members.get(MASK.name), *LOSS_MASK.spellings):
            self._move_to_the_labels()

    @property
    def _label(self) -> Member | None:
        return self._members.get(self._operator.label) if self._are_hard else None

    def _choose_labels(self, data: Member) -> None:
        binding = self._binding
        name = self._operator.label
        if not self._are_hard or name in binding.left_out:
            return
        shifted = None if Meaning(name) in binding.explicit else binding.beside(data, SHIFTED)
        if shifted and not (self._label and binding.probe(_is_cut_short, shifted, self._label, data)):
            self._members[name] = shifted
        if name not in self._members and self._ids and binding.request.model and self._kind == "causal":
            self._members[name] = self._ids
        if (label := self._label) and is_named(label, SHIFTED):
            self.shift = Setting(False, label.container.label_of(label.name))
            if (mask := self._members.get(LOSS_MASK.name)) and Meaning(LOSS_MASK.name) not in binding.explicit:
                raise InputError(
                    f"{mask.container.label_of(mask.name)} may go with the labels or with {label.name}. ",
                    Either(f"If it is shifted too, give --input {LOSS_MASK.name}={mask.name}. "),
                    "To use the labels that are not shifted, give ",
                    ignoring(label.name),
                )

    def _compare(self, tokens: Member | None) -> Relation | None:
        """What these tokens are to the input ids. It is None if either is missing."""
        if not (tokens and self._ids):
            return None
        if tokens == self._ids:
            return Relation.SAME
        if tokens not in self._relations:
            masks = [self._members[MASK.name]] if MASK.name in self._members else []
            self._relations[tokens] = self._binding.probe(partial(_relation, self._ignored), tokens, self._ids, *masks)
        return self._relations[tokens]

    def _choose_mask(self, data: Member) -> None:
        """The attention_mask belongs to the input ids, which in an encoder and decoder are not the labels."""
        binding = self._binding
        if Meaning(MASK.name) in binding.explicit or MASK.name in binding.left_out:
            return
        mask = self._members.get(MASK.name)
        if mask and not is_named(mask, ENCODER_MASK):
            return
        decoders = binding.beside(data, DECODER_MASK)
        has_encoder = self._kind == "seq2seq" or decoders or binding.beside(data, "decoder_input_ids")
        if mask and (has_encoder or self._compare(self._label) is Relation.OTHER):
            label = self._label
            if not has_encoder and label and not binding.probe(partial(_is_redundant, self._ignored), label, mask):
                raise InputError(
                    f"{mask.container.label_of(mask.name)} belongs to {INPUT_IDS}, which are not the labels, so it may "
                    "be an encoder's. If it is, give ",
                    ignoring(mask.name),
                    ". If it marks the labels' padding too, ",
                    Either(f"give --input {MASK.name}={mask.name}", f"name it {MASK.name}"),
                )
            binding.set_aside.add(self._members.pop(MASK.name))
        if decoders:
            self._members[MASK.name] = decoders

    def _check_other_dumps(self) -> None:
        """Rows that are bound from another dump must be those of the same tokens."""
        floats = [each.name for each in self._operator.inputs if each.role is Role.ROW and each.kind is Kind.FLOAT]
        for name in (name for name in floats if name in self._members):
            theirs = self._binding.beside(self._members[name], INPUT_IDS)
            if theirs and self._ids and self._compare(theirs) is not Relation.SAME:
                raise InputError(
                    f"{theirs.source.label} differs from {self._ids.source.label}, so the rows of {name} belong to "
                    "other tokens. If that is meant, give ",
                    ignoring(INPUT_IDS),
                )

    def _ask_the_model(self, folder: str) -> None:
        if "causal" not in self._kind:
            self.shift = Setting(False, folder)
        elif self._kind == "causal" and self._compare(self._label) is Relation.SAME:
            self.shift = Setting(True, folder)
        elif self._kind == "causal" and not self._operator.label and LOSS_MASK.name in self._members:
            self.shift = Setting(True, folder)  # the mask is all that there is of the labels

    def _move_to_the_labels(self) -> None:
        """A loss_mask shifts with the labels, also if it is bound as Mask."""
        self._members.setdefault(LOSS_MASK.name, self._members.pop(MASK.name))
        if mask := self._binding.search(MASK.name, MASK.spellings):
            self._members[MASK.name] = mask
