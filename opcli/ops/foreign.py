"""Tensors and settings of other libraries that change a result, and that no operator here takes."""

from collections.abc import Iterator, Mapping
from typing import Any

from opcli.errors import InputError
from opcli.ops.attributes import Attribute
from opcli.ops.tensors import Aliases, Tensor

AXIS = Attribute("axis", int, -1, "")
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
TIED = "tie_word_embeddings"


def is_neutral(attribute: Attribute, value: Any, data_axes: int) -> bool:
    """Whether a value of an attribute leaves the result as it is without it."""
    try:
        value = attribute.parse(value, "")
    except InputError:
        return False
    return bool(value == attribute.default or (attribute is AXIS and value == data_axes - 1))


def logit_changes(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The settings with which a model scales or caps its logits, each with its value."""
    text = config.get("text_config")
    for settings in (config, text if isinstance(text, dict) else {}):
        for name, neutral in LOGIT_SETTINGS.items():
            if settings.get(name) not in (None, neutral):
                yield name, settings[name]
        if "t5" in str(settings.get("model_type")) and settings.get(TIED, True):
            yield TIED, True  # T5 then scales its hidden states by d_model^-0.5
