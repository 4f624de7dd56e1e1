"""Finds each of an operator's tensors: through `--input`, else in the input, else in a `--with` file."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from opcli.engine.bind.attributes import lineage
from opcli.engine.bind.names import Meaning, meaning_of
from opcli.engine.request import Request
from opcli.errors import Either, InputError, Option, Words
from opcli.ops.declare import EPMAP
from opcli.ops.tensors import GRAD, Tensor
from opcli.storage.container import Container
from opcli.storage.files import Files
from opcli.storage.members import Member, answering, listing, only
from opcli.storage.output import RECORD, record_of
from opcli.storage.spelling import level_name, normal
from opcli.storage.urls import redacted
from opcli.version import FORMAT

MOST_WEIGHTS = 8  # of a model's other weights are listed by name


class Probe(NamedTuple):
    """A look at some tensors' values, on which the binding depends. A later call repeats it."""

    look: Callable[..., Any]
    members: tuple[Member, ...]
    found: Any
    gives: str = ""
    """The level of the LoD that `found` is. A later call may then find other offsets."""


class Binding:
    def __init__(self, request: Request, main: Container | None, files: Files) -> None:
        self.request = request
        self.main = main
        self.files = files
        self.supplements = list(dict.fromkeys(files.container(files.parse(text)) for text in request.supplements))
        self.containers = [main, *self.supplements] if main else self.supplements
        for container in self.containers:
            _check_format(container)
        self.known = request.operator.reads(bool(request.operator.differentiated))
        self.explicit = self._explicit()
        self.left_out = set(map(self._left_out, request.ignore)) - set(map(str, self.explicit))
        self.members = self._members()
        self.probes: list[Probe] = []
        self.is_repeatable = True
        """The probes tell whether it holds for a later call."""
        self.is_for_one_shape = False
        self.set_aside: set[Member] = set()
        """Tensors that are known to take no part in this job, whatever their names."""

    def probe(self, look: Callable[..., Any], *members: Member) -> Any:
        self.probes.append(Probe(look, members, look(*(member.source for member in members))))
        return self.probes[-1].found

    def ignores(self, *names: str) -> bool:
        return not set(map(normal, names)).isdisjoint(map(normal, self.request.ignore))

    def beside(self, neighbour: Member, *spellings: str) -> Member | None:
        """A tensor that no operator declares: in the container of `neighbour`, or else where any tensor is sought."""
        for spelling in () if self.ignores(*spellings) else spellings:
            own = only(neighbour.container, spelling, answering(neighbour.container, [spelling]))
            if found := own or self.search(spelling, (spelling,)):
                return found
        return None

    def _declared(self) -> str:
        names = [f"{t.name}, {level_name(t.name, 0)}" if t.lod else t.name for t in self.known]
        return f"{self.request.name} reads {', '.join(names)}"

    def _left_out(self, spelling: str) -> str:
        """The tensor that `--ignore` leaves out. Where datasets compete for it, only the one named goes."""
        meaning = meaning_of(spelling, self.known)
        for holder in (container for container in self.containers if spelling in container.names()):
            if sum(str(meaning_of(member, self.known)) == str(meaning) for member in holder.names()) > 1:
                return ""
        return str(meaning or "")

    def _explicit(self) -> dict[Meaning, Member]:
        members: dict[Meaning, Member] = {}
        for binding in self.request.bindings:
            spelling, _, source = binding.partition("=")
            if not source or not (meaning := meaning_of(spelling, self.known)):
                raise InputError(f"--input {redacted(spelling)}: write it as NAME=SOURCE. {self._declared()}")
            if str(meaning) in map(str, members):
                raise InputError(f"--input gives {meaning} twice")
            members[meaning] = self._resolve(str(meaning), source)
        return members

    def _resolve(self, name: str, text: str) -> Member:
        location = self.files.parse(text)
        found = self.main.locate(text) if self.main else None
        if not found and self.main and not os.path.exists(location.path):
            raise InputError(
                f"--input {name}={text}: there is no such file, and no such dataset in {self.main.label}, "
                f"which holds: {listing(self.main.names())}"
            )
        if not found:
            file = self.files.file(location.path)
            _check_format(file)
            found = file.locate(location.inside) if location.inside.strip("/") else (file, "")
            if not found:
                raise InputError(f"{file.label} has no {location.inside}. It holds: {listing(file.names())}")
        container, member = found
        if member and (not container.is_group(member) or container.why_not_dense(member)):
            return Member(container, member)
        container = container.group(member) if member else container
        tensors = container.tensors()
        chosen = only(
            container, name, tensors[:1] if len(tensors) == 1 or container.single else answering(container, [name])
        )
        if chosen is None:
            raise InputError(f"{container.label} holds {listing(tensors)}. Name one: --input {name}=FILE:dataset")
        return chosen

    def first(self, name: str, found: Iterable[Member | None]) -> Member | None:
        """Of what each container offers for `name`: the input's, else that of the one `--with` file that has it."""
        offers = filter(None, found)
        if (first := next(offers, None)) and first.container is not self.main and (second := next(offers, None)):
            raise InputError(
                f"{first.container.label_of(first.name)} and {second.container.label_of(second.name)} both supply "
                f"{name}. Leave one file out, or choose with --input {name}=SOURCE"
            )
        return first

    def search(self, name: str, spellings: tuple[str, ...]) -> Member | None:
        def within(container: Container) -> Member | None:
            taken = {member.name for member in self.explicit.values() if member.container is container} - {name}
            return only(container, name, answering(container, spellings, {*self.request.ignore, *taken}))

        return self.first(name, map(within, self.containers))

    def _stand_ins(self) -> Mapping[str, str]:
        """The operator's stand-ins, if the first of their tensors is missing and its stand-in is there."""
        stand_ins = self.request.operator.stand_ins
        for name, stand_in in list(stand_ins.items())[:1]:
            is_there = Meaning(name) in self.explicit or (name not in self.left_out and self.search(name, (name,)))
            if not is_there and self.search(name, (stand_in,)):
                return stand_ins
        return {}

    def _members(self) -> dict[str, Member]:
        operator = self.request.operator
        stand_ins = self._stand_ins()
        members = {}
        for tensor in operator.reads(self.request.grad):
            name = tensor.name
            found = self.explicit.get(Meaning(name))
            if not found and name in stand_ins:
                found = self.search(stand_ins[name], (stand_ins[name],))
            elif not found and name not in self.left_out:
                found = self.search(name, (name, *tensor.aliases.also)) or self.search(name, tensor.aliases.otherwise)
            if found:
                members[name] = found
            elif name not in self.left_out:
                self._refuse_other_forms(tensor)
        if self.main and self.main.single and not any(member.container is self.main for member in members.values()):
            members.setdefault(operator.inputs[0].name, Member(self.main, self.main.names()[0]))
        return members

    def _refuse_other_forms(self, tensor: Tensor) -> None:
        for container in self.containers:
            members = (member for name in tensor.spellings for member in container.spellings().get(normal(name), ()))
            for member in filter(container.why_not_dense, members):
                if member not in self.request.ignore:
                    raise InputError(f"{container.label_of(member)} {container.why_not_dense(member)}")

    def missing(self, tensor: Tensor, hint: str = "") -> InputError:
        where = " or ".join(container.label for container in self.containers if container.label)
        text = f"{self.request.name} needs {tensor.name} ({tensor.help}), which is not in {where or 'the input'}."
        if self.main:
            groups = [name for name in self.main.names()[:1000] if self.main.is_group(name)]
            text += f"\nThere is: {listing([name for name in self.main.names() if name not in groups])}."
            text += f" Its groups, each named as FILE:/group, are: {listing(groups)}." if groups else ""
        fixes: list[Words] = [
            Either(f"\nBind it with --input {tensor.name}=SOURCE, or supply it with --with FILE", "\nAdd it")
        ]
        if tensor.name.endswith(GRAD):
            fixes += ", or give ", Option("grad_ones", True), " to use ones"
        if tensor.table.sharded:
            fixes += ", or name its shards with ", Option(EPMAP.name)
        return InputError(text, *fixes, hint)

    def unused(self, used: set[Member], model: Iterable[Container] = ()) -> tuple[list[str], list[str]]:
        """The tensors and the attributes that the run leaves aside. Those of another file come with its name."""
        settings = {normal(attribute.name) for attribute in self.request.operator.attributes if attribute.from_files}
        settings -= set(map(normal, self.request.ignore))

        def aside(container: Container, names: Iterable[str]) -> list[str]:
            left = [name for name in names if normal(name) not in settings and name not in RECORD]
            weights = [name for name in left if "." in name and container.label and not self.ignores(name)]
            if len(weights) > MOST_WEIGHTS:
                left = [*sorted(set(left).difference(weights)), f"{len(weights):,} other weights"]
            return [name if container is self.main else container.label_of(name) for name in left]

        holders = dict.fromkeys((*self.containers, *model))
        tensors = [aside(each, (n for n in each.tensors() if Member(each, n) not in used)) for each in holders]
        attributes = [aside(each, each.attributes()) for each in lineage(self.containers)]
        return [name for names in tensors for name in names], [name for names in attributes for name in names]


def _check_format(container: Container) -> None:
    version = record_of(container).get("opcli_format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{container.label} is in opcli's format {version}, which is newer than {FORMAT}. Upgrade opcli"
        )
