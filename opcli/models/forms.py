"""The form of a language model's head: where its tensors lie, and which settings of config.json change its logits.

`heads.json` gives the form for each model class of transformers. `tools/derive_heads.py` writes that table.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

Config: TypeAlias = Mapping[str, Any]
TABLE = Path(__file__).with_name("heads.json")
ABSENT = object()
SCALE_RULES = {
    "times": lambda value, width: 1 if value is None else value,
    "over": lambda value, width: 1 if value is None else 1 / value,
    "times, over the width": lambda value, width: value / width,
    "if true, over the root of the width": lambda value, width: width**-0.5 if value else 1,
}
"""The factor on the logits, from a setting's value and the width of the hidden states."""


def lookup(config: Config, path: str) -> Any:
    """The setting at a path such as text_config.vocab_size, or ABSENT."""
    value: Any = config
    for name in path.split("."):
        value = value.get(name, ABSENT) if isinstance(value, Mapping) else ABSENT
    return value


@dataclass(frozen=True)
class Form:
    kind: str
    """One of "causal", "seq2seq", "masked" and "causal or masked"."""
    linear: str = "hidden states"
    """What the last linear layer turns into the logits: the "hidden states", its own "input", or "unknown"."""
    weights: Sequence[str] = ()
    embeddings: Sequence[str] = ()
    """The tensors that take the place of a weight that is tied, and so not saved."""
    tied: Sequence[str] = ()
    """The settings that say whether it is tied. Without any, it always is."""
    biases: Sequence[str] = ()
    scale_rule: str = ""
    scale: Sequence[str] = ()
    cap: Sequence[str] = ()
    classes: Sequence[str] = ()
    cuts: bool = False
    """The weight may have more rows than there are classes."""
    requires: Sequence[str] = ()
    """The form holds only where these settings have their defaults."""
    defaults: Config = field(default_factory=dict)

    def setting(self, config: Config, paths: Sequence[str]) -> Any:
        """The first of these settings that `config` has, or else the default. It is None if there are no paths."""
        given = (value for path in paths if (value := lookup(config, path)) is not ABSENT)
        found = next(given, ABSENT if paths else None)
        return self._default(config, paths[0]) if found is ABSENT else found

    def _default(self, config: Config, path: str) -> Any:
        """A part such as text_config may be of a model type of its own, which brings its defaults along."""
        part, _, name = path.rpartition(".")
        for form in forms_of(str(lookup(config, f"{part}.model_type"))).values() if part else ():
            if name in form.defaults:
                return form.defaults[name]
        return self.defaults.get(path)

    def is_tied(self, config: Config) -> bool:
        return not self.tied or bool(self.setting(config, self.tied))

    def logit_scale(self, config: Config, width: int) -> float:
        return float(SCALE_RULES[self.scale_rule](self.setting(config, self.scale), width)) if self.scale else 1.0

    def softcap(self, config: Config) -> float:
        return float(self.setting(config, self.cap) or 0)

    def unmet(self, config: Config) -> list[str]:
        """The settings with which the head has another form."""
        return [path for path in self.requires if self.setting(config, [path]) != self.defaults.get(path)]


@cache
def table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())


@cache
def forms_of(model_type: str) -> dict[str, Form]:
    """The forms of a model type, by the name of their class."""
    return {name: Form(**entry["form"]) for entry in table()["forms"] for name in entry["models"].get(model_type, ())}


def class_of(config: Config) -> str:
    """It is empty if `config` names none."""
    names = config.get("architectures") or [""]
    return str(names[0] if isinstance(names, list) else names)


def form_of(config: Config) -> Form | None:
    """The form of the class that `config` names. If it names none, that of its model type's usual class."""
    forms = forms_of(str(config.get("model_type")))
    if named := class_of(config).lower():
        return next((form for name, form in forms.items() if name.lower() == named), None)
    kinds = ["seq2seq"] if config.get("is_encoder_decoder", True) else []
    kinds += ["causal", "masked"] if config.get("is_decoder") else ["masked", "causal"]
    return next((form for kind in kinds for form in forms.values() if kind in form.kind), None)


def is_setting(name: str) -> bool:
    """Whether some model scales or caps its logits by a setting of this name."""
    paths = (path for entry in table()["forms"] for field in ("scale", "cap") for path in entry["form"].get(field, ()))
    return any(path.rpartition(".")[2] == name for path in paths)
