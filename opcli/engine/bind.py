"""Finds each of an operator's tensors: through `--input`, else in the input, else in a `--with` file."""

import os

from opcli.engine.names import Member, answering, declared_name, listing, normal, only
from opcli.engine.request import Request
from opcli.errors import InputError
from opcli.ops.declare import GRAD, Tensor
from opcli.storage.files import Files, parse
from opcli.storage.output import RECORD, record_of
from opcli.storage.source import Container
from opcli.version import FORMAT


class Binding:
    def __init__(self, request: Request, main: Container | None, files: Files) -> None:
        self.request, self.main, self.files = request, main, files
        supplements = [files.container(parse(text)) for text in request.supplements]
        self.containers = [main, *supplements] if main else supplements
        for container in self.containers:
            _check_format(container)
        self._known = request.operator.reads(bool(request.operator.differentiated))
        self.explicit = self._explicit()
        self.left_out = set(map(self._left_out, request.ignore)) - self.explicit.keys()
        self.members = self._members()
        self.used: set[Member] = set()
        for name, member in self.explicit.items():
            check_beside(member, name, self.absent())

    def _declared(self) -> str:
        names = [f"{tensor.name}, {tensor.name}@LOD0" if tensor.lod else tensor.name for tensor in self._known]
        return f"{self.request.name} reads {', '.join(names)}"

    def _left_out(self, spelling: str) -> str:
        """The tensor that `--ignore` leaves out. Where datasets compete for it, only the one named goes."""
        name = declared_name(spelling, self._known)
        holders = [container for container in self.containers if spelling in container.names()]
        if not name and not holders:
            raise InputError(f"--ignore {spelling}: there is no such tensor. {self._declared()}")
        name = name.replace("@LENGTHS", "@LOD0")
        for holder in holders:
            meanings = [declared_name(member, self._known).replace("@LENGTHS", "@LOD0") for member in holder.names()]
            if meanings.count(name) > 1:
                return ""
        return name

    def _explicit(self) -> dict[str, Member]:
        members = {}
        for binding in self.request.bindings:
            spelling, _, source = binding.partition("=")
            name = declared_name(spelling, self._known)
            if not name or not source:
                raise InputError(f"--input {binding}: write it as NAME=SOURCE. {self._declared()}")
            if name in members:
                raise InputError(f"--input gives {name} twice")
            members[name] = self._resolve(name, source)
        return members

    def _resolve(self, name: str, text: str) -> Member:
        location, found = parse(text), self.main.locate(text) if self.main else None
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
        if member and not container.is_group(member):
            return Member(container, member)
        container = container.group(member) if member else container
        tensors = container.tensors()
        chosen = only(container, name, tensors if len(tensors) == 1 else answering(container, [name]))
        if chosen is None:
            raise InputError(f"{container.label} holds {listing(tensors)}. Name one: --input {name}=FILE:dataset")
        return chosen

    def _search(self, name: str, *also: str) -> Member | None:
        for container in self.containers:
            taken = {member.name for member in self.explicit.values() if member.container is container} - {name}
            if found := only(container, name, answering(container, (name, *also), {*self.request.ignore, *taken})):
                return found
        return None

    def _members(self) -> dict[str, Member]:
        operator, members = self.request.operator, {}
        first = next(iter(operator.stand_ins), "")
        is_there = not first or first in self.explicit or (first not in self.left_out and self._search(first))
        stand_ins = {} if is_there or not self._search(operator.stand_ins[first]) else operator.stand_ins
        for tensor in operator.reads(self.request.grad):
            found = self.explicit.get(tensor.name)
            if not found and tensor.name in stand_ins:
                found = self._search(stand_ins[tensor.name])
            elif not found and tensor.name not in self.left_out:
                found = self._search(tensor.name, *tensor.also)
            if found:
                members[tensor.name] = found
        if self.main and self.main.single and not any(member.container is self.main for member in members.values()):
            members.setdefault(operator.inputs[0].name, Member(self.main, self.main.names()[0]))
        return members

    def absent(self) -> list[str]:
        """The optional inputs that are neither there nor left out on purpose."""
        optional = [tensor.name for tensor in self.request.operator.inputs if tensor.optional]
        return [name for name in optional if name not in self.members and name not in self.left_out]

    def missing(self, tensor: Tensor) -> InputError:
        where = " or ".join(container.label for container in self.containers if container.label)
        text = f"{self.request.name} needs {tensor.name} ({tensor.help}), which is not in {where or 'the input'}."
        if self.main:
            groups = [name for name in self.main.names()[:1000] if self.main.is_group(name)]
            text += f"\nThere is: {listing([name for name in self.main.names() if name not in groups])}."
            text += f" Its groups, each named as FILE:/group, are: {listing(groups)}." if groups else ""
        text += f"\nBind it with --input {tensor.name}=SOURCE, or supply it with --with FILE"
        text += ", or give --grad-ones to use ones" if tensor.name.endswith(GRAD) else ""
        return InputError(text + (", or name its shards with --epmap" if tensor.sharded else ""))

    def unused(self) -> list[str]:
        """The tensors of the input that the run leaves aside."""
        settings = {normal(attribute.name) for attribute in self.request.operator.attributes if attribute.from_files}
        return [
            name
            for name in (self.main.names() if self.main else [])
            if self.main
            and Member(self.main, name) not in self.used
            and normal(name) not in settings
            and name not in RECORD
            and not self.main.is_group(name)
        ]


def check_beside(member: Member, bound: str, absent: list[str]) -> None:
    """Refuse to take a tensor from a place where one of the `absent` optional inputs lies beside it."""
    # A layer's parameters often differ only in their last word: fc.weight, fc.bias.
    prefix = member.name[: max(member.name.rfind("."), member.name.rfind("_")) + 1]
    for name in absent:
        for beside in answering(member.container, (name, prefix + name)):
            raise InputError(
                f"{member.container.label_of(beside)} lies beside {bound}, and would be left behind. "
                f"Bind it too with --input {name}=SOURCE, or give --ignore {name}"
            )


def _check_format(container: Container) -> None:
    version = record_of(container).get("opcli_format", FORMAT)
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{container.label} is in opcli's format {version}, which is newer than {FORMAT}. Upgrade opcli"
        )
