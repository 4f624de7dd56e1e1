"""Settings of other libraries that change a result, and that no operator here takes under these names."""

from collections.abc import Callable, Mapping
from typing import Any

from opcli.errors import InputError
from opcli.ops.attributes import Attribute

IsNeutral = Callable[[Any, Mapping[str, Any]], bool]
"""From a setting's value and the job's attributes, whether the result is the same without the setting."""

CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
SCALES = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "logits_mup_width_multiplier",
    "output_multiplier",
    "output_multiplier_scale",
)


def has_value(attribute: Attribute, value: Any, *neutral: Any) -> bool:
    try:
        return attribute.parse(value, "") in neutral
    except InputError:
        return False


def neutral_at(neutral: Any) -> IsNeutral:
    """A setting that is not set is neutral too. Formats without None save it as text."""
    attribute = Attribute("", type(neutral), neutral, "")
    return lambda value, attrs: str(value).lower() in ("none", "null") or has_value(attribute, value, neutral)


LOGIT_SETTINGS = dict.fromkeys(CAPS, neutral_at(0.0)) | dict.fromkeys(SCALES, neutral_at(1.0))
"""The names that models have for the cap and the scale of their logits."""
SOFTMAX_SETTINGS = LOGIT_SETTINGS | {"temperature": neutral_at(1.0), "use_softmax": neutral_at(True)}
