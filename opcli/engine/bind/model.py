"""What a job takes from a model's folder: the one that `--model` names, or the one that W lies in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.head import CONFIG, Head, Model, refuse_unknown
from opcli.engine.bind.tensors import Binding
from opcli.errors import InputError, Option, ignoring
from opcli.ops.declare import HeadNames
from opcli.ops.foreign import CAPS, LOGIT_SETTINGS
from opcli.storage.listing import read_json
from opcli.storage.source import Container, reading
from opcli.storage.versions import Version


@dataclass
class Taken:
    """All but the tensors, which go into the binding."""

    settings: dict[str, Setting] = field(default_factory=dict)
    kind: str = ""
    """That of the model's `Form`, if it is known."""
    classes: dict[str, int] = field(default_factory=dict)
    """The tensors of which only so many rows are used."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """For each table, the names that the weight of its layer has in the model."""
    folders: list[Container] = field(default_factory=list)
    files: set[Version] = field(default_factory=set)

    def read(self, path: Path) -> Any:
        version, content = read_json(path) or (None, None)
        self.files.update([version] if version else [])
        return content


def _named_folder(binding: Binding, option: str) -> Path | None:
    if (given := getattr(binding.request, option)) is None:
        return None
    if not (folder := binding.files.parse(given).path).is_dir():
        raise InputError(Option(option, given), " must name a local folder, as save_pretrained writes it")
    return folder


def _check_untyped(binding: Binding, model: Model, names: HeadNames) -> None:
    """A config.json of no model type changes nothing, unless it has a setting that is known to scale or cap."""
    text = model.config.get("text_config")
    for name, value in (model.config | text if isinstance(text, dict) else model.config).items():
        attribute = names.cap if name in CAPS else names.scale
        is_settled = binding.ignores(name) or binding.request.flags.get(attribute) is not None
        if name in LOGIT_SETTINGS and not LOGIT_SETTINGS[name](value, {}) and not is_settled:
            is_taken = any(each.name == attribute for each in binding.request.operator.attributes)
            raise InputError(
                f"{model.path}: {name} is {value}, so the model scales or caps its logits. ",
                *(("Say how with ", Option(attribute), ". ") if is_taken else ()),
                "If X or W has it in it already, give ",
                ignoring(name),
            )


def _take_head(binding: Binding, names: HeadNames, taken: Taken) -> None:
    table = binding.members.get(names.weight)
    named = _named_folder(binding, names.option)
    folder = named or (table.container.folder if table and not binding.ignores(CONFIG) else None)
    config = taken.read(folder / CONFIG) if folder else None
    if named and not (isinstance(config, dict) and config.get("model_type")):
        raise InputError(f"{named} has no {CONFIG} with a model_type, so it is no folder of transformers")
    if not folder or not isinstance(config, dict):
        return
    model = Model(folder, config)
    if not config.get("model_type"):
        return _check_untyped(binding, model, names)
    operator = binding.request.operator
    if not operator.heads and table:
        raise InputError(
            f"{model.path} lies beside {names.weight}, and {operator.name} does not compute that model's head. ",
            f"If {names.weight} is not part of it, give ",
            ignoring(CONFIG),
        )
    if (form := model.form) is None:
        raise refuse_unknown(model, names)
    taken.kind = taken.kind or form.kind
    if operator.heads:
        head = Head(binding, model, form, names)
        binding.members |= head.members
        taken.settings |= head.settings()
        taken.classes |= head.cuts()
        taken.layers[names.weight] = list(form.weights)
        taken.folders += [binding.files.file(folder)] if named else []


def take(binding: Binding) -> Taken:
    operator = binding.request.operator
    taken = Taken()
    for names in operator.heads or ([HeadNames()] if operator.loss else []):
        _take_head(binding, names, taken)
    if operator.pools and (folder := _named_folder(binding, "model")):
        from opcli.models.sentences import pooling_of

        with reading(str(folder)):
            taken.settings = {
                name: Setting(value, str(folder)) for name, value in pooling_of(folder, taken.read).items()
            }
    return taken
