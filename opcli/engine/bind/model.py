"""What a job takes from a model's folder: the one that `--model` names, or the one that W lies in."""

from pathlib import Path
from typing import Any

from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.tensors import Binding
from opcli.errors import InputError, Option, ignoring
from opcli.models import CONFIG
from opcli.ops.declare import HeadNames
from opcli.ops.foreign import CAPS, LOGIT_SETTINGS
from opcli.storage.container import Container
from opcli.storage.source import reading
from opcli.storage.versions import Version


class Taken:
    """All but the tensors, which go into the binding."""

    def __init__(self) -> None:
        self.settings: dict[str, Setting] = {}
        self.kind = ""
        """That of the model's `Form`, if it is known."""
        self.classes: dict[str, int] = {}
        """The tensors of which only so many rows are used."""
        self.layers: dict[str, list[str]] = {}
        """For each table, the names that the weight of its layer has in the model."""
        self.folders: list[Container] = []
        self.files: set[Version] = set()

    def read(self, path: Path) -> Any:
        """A JSON file's content, or None if it is not there."""
        from opcli.storage.listing import read_json

        if (found := read_json(path)) is None:
            return None
        version, content = found
        self.files.add(version)
        return content


def _named_folder(binding: Binding, option: str) -> Path | None:
    if (given := getattr(binding.request, option)) is None:
        return None
    if not (folder := binding.files.parse(given).path).is_dir():
        raise InputError(Option(option, given), " must name a local folder, as save_pretrained writes it")
    return folder


def _check_untyped(binding: Binding, path: Path, config: dict[str, Any], names: HeadNames) -> None:
    """A config.json of no model type changes nothing, unless it has a setting that is known to scale or cap."""
    text = config.get("text_config")
    for name, value in (config | text if isinstance(text, dict) else config).items():
        attribute = names.cap if name in CAPS else names.scale
        is_settled = binding.ignores(name) or binding.request.flags.get(attribute) is not None
        if name in LOGIT_SETTINGS and not LOGIT_SETTINGS[name](value, {}) and not is_settled:
            is_taken = any(each.name == attribute for each in binding.request.operator.attributes)
            raise InputError(
                f"{path}: {name} is {value}, so the model scales or caps its logits. ",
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
    if not config.get("model_type"):
        return _check_untyped(binding, folder / CONFIG, config, names)
    from opcli.engine.bind.head import Head, Model, refuse_unknown

    model = Model(folder, config)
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
