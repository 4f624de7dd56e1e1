"""A language model's head, in an operator's terms. It is computed only if its form is known."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from opcli.engine.bind.attributes import Setting
from opcli.engine.bind.tensors import Binding
from opcli.errors import Either, InputError, Option, Words, ignoring
from opcli.models import CONFIG, forms
from opcli.models.forms import Form
from opcli.ops.declare import HeadNames
from opcli.storage.container import Container
from opcli.storage.members import Member
from opcli.storage.source import are_equal, reading

DUMP = """Dump the input of its last linear layer:
    keep = lambda layer, args: torch.save({"X": args[0].detach(), "labels": labels}, "dump.pt")
    model.get_output_embeddings().register_forward_pre_hook(keep)
    model(**inputs)
"""


class Model(NamedTuple):
    folder: Path
    config: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.folder / CONFIG

    @property
    def form(self) -> Form | None:
        return forms.form_of(self.config)

    def __str__(self) -> str:
        name = forms.class_of(self.config)
        return f"{self.config['model_type']}{f' ({name})' if name else ''}"


def _way_out(model: Model, names: HeadNames, tensors: dict[str, str]) -> tuple[Words, ...]:
    bindings = " ".join(f"--input {name}={model.folder}:{member}" for name, member in tensors.items())
    without = Either(
        f"Then, without {Option(names.option).flag}, give {bindings} ", f"Then give {' and '.join(tensors)}"
    )
    return DUMP, without, Either(ignoring(CONFIG).flag, f" in place of {names.option}")


def refuse_unknown(model: Model, names: HeadNames) -> InputError:
    return InputError(
        f"{model.path}: opcli does not know the head of {model}. Its table is that of transformers "
        f"{forms.table()['transformers']}.\n",
        *_way_out(model, names, {names.weight: "NAME"}),
        ", with the layer's bias if it has one, and ",
        Option(names.scale),
        " or ",
        Option(names.cap),
        " if the model changes its logits after it. Or dump the logits, and run softmax-cross-entropy",
    )


def _spellings(names: Iterable[str]) -> list[str]:
    """The folder of a base model leaves out the first part of each name, as in wte.weight."""
    shortened = [name.partition(".")[2] for name in names if name.count(".") > 1]
    return [*names, *shortened]


class Head:
    def __init__(self, binding: Binding, model: Model, form: Form, names: HeadNames) -> None:
        self._binding = binding
        self._model = model
        self._form = form
        self._names = names
        self._given = binding.members.get(names.weight)
        self._check_form()
        if self._given:
            self._check_given(self._given)
        self._weight = self._given or self._saved_weight(self._folder) or self._refuse_missing()
        self.members = {names.weight: self._weight}
        is_open = names.bias not in binding.members and names.bias not in binding.left_out
        if is_open and (bias := self._saved_bias()):
            self.members[names.bias] = bias

    @property
    def _folder(self) -> Container:
        return self._binding.files.file(self._model.folder)

    def _saved_weight(self, holder: Container) -> Member | None:
        """A weight that is saved beats the embedding that it would be tied to, as in the library."""
        tied = _spellings(self._form.embeddings) if self._form.is_tied(self._model.config) else []
        return next((Member(holder, name) for name in (*self._form.weights, *tied) if name in holder), None)

    def _saved_bias(self) -> Member | None:
        """One that is not saved is 0."""
        biases = [name for name in self._form.biases if not self._binding.ignores(name)]
        for holder in [self._given.container] if self._given else []:
            if found := [name for name in biases if name in holder]:
                return Member(holder, found[0])
        return next((Member(self._folder, name) for name in biases if name in self._folder), None)

    def _refuse_missing(self) -> Member:
        is_tied = self._form.embeddings and self._form.is_tied(self._model.config)
        reason = "nor an embedding that it could be tied to" if is_tied else "and it is not tied to the embedding"
        raise InputError(
            f"{self._model.folder} does not hold the head {' or '.join(self._form.weights)} of {self._model}, "
            f"{reason}. Save the model with its head, and unpack one that is quantised"
        )

    def _check_form(self) -> None:
        model = self._model
        form = self._form
        if form.linear == "input":
            found = {self._names.weight: self._saved_weight(self._folder), self._names.bias: self._saved_bias()}
            tensors = {self._names.weight: "NAME"} | {name: member.name for name, member in found.items() if member}
            problem = f"{model.path}: {model} has further layers between its hidden states and its last linear layer.\n"
            raise InputError(problem, *_way_out(model, self._names, tensors))
        if (unmet := form.unmet(model.config)) or form.linear == "unknown":
            cause = f"with this {unmet[0]}, " if unmet else ""
            raise InputError(
                f"{model.path}: {cause}the logits of {model} are not those of one linear layer. Dump them, and run "
                "softmax-cross-entropy. To compute the linear layer all the same, give ",
                ignoring(CONFIG),
            )

    def _check_given(self, given: Member) -> None:
        """A W that the user binds may be a copy of the head under any name, but no other tensor of the model."""
        is_embedding = given.name in _spellings(self._form.embeddings)
        saved = self._saved_weight(given.container)
        if is_embedding and not (saved and saved.name in self._form.weights):
            saved = self._saved_weight(self._folder)
        if (not saved and not is_embedding) or (saved and saved.name == given.name):
            return
        key = f"{given.name} is the head"
        if saved and key not in given.container.derived:  # a batch compares them once
            given.container.derived[key] = are_equal(given.source, saved.source)
        if not (saved and given.container.derived[key]):
            raise InputError(
                f"{given.container.label_of(given.name)} is not the head of {self._model}, which is "
                f"{saved.name if saved else self._form.weights[0]}. Bind that. To use this one all the same, give ",
                ignoring(CONFIG),
            )

    def settings(self) -> dict[str, Setting]:
        """The scale and the cap, unless they are neutral. An operator without the attribute refuses them."""
        form = self._form
        model = self._model
        with reading(str(model.path)):
            scale = form.logit_scale(model.config, self._weight.source.width or 1)
            cap = form.softcap(model.config)
        found = {}
        attributes = {attribute.name: attribute for attribute in self._binding.request.operator.attributes}
        for name, paths, value, neutral in (
            (self._names.scale, form.scale, scale, 1),
            (self._names.cap, form.cap, cap, 0),
        ):
            own_names = [path.rpartition(".")[2] for path in paths]
            if value == neutral or self._binding.ignores(name, *own_names):
                continue
            if name not in attributes:
                raise InputError(
                    f"{model.path}: {model} has a {name} of {value:g}, and {self._binding.request.name} has none. "
                    "If X or W has it in it already, give ",
                    ignoring(own_names[0]),
                )
            found[name] = Setting(attributes[name].parse(value, f"{model.path}: {own_names[0]}"), str(model.path))
        return found

    def cuts(self) -> dict[str, int]:
        """The classes of a model whose head has further rows, by the names of its tensors."""
        classes = self._form.setting(self._model.config, self._form.classes)
        rows = self._weight.source.rows
        if classes in (None, rows):
            return {}
        if self._form.cuts and type(classes) is int and classes > 0:
            return dict.fromkeys((self._names.weight, self._names.bias), classes)
        raise InputError(
            f"{self._weight.source.label} has {rows:,} rows, but {self._form.classes[0]} in {self._model.path} is "
            f"{classes}. Correct one of them. To use all the rows, bind {self._names.weight} and give ",
            ignoring(CONFIG),
        )
