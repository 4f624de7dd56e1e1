"""Going through a file's groups and tensors."""

from collections.abc import Iterator
from functools import cache

from opcli import ops
from opcli.engine.names import normal
from opcli.errors import InputError
from opcli.storage.files import natural
from opcli.storage.output import RECORD
from opcli.storage.source import Container


def groups(
    container: Container, path: str = "", above: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Container]]:
    """The container and every group below it, in natural order. A link back up is not followed."""
    yield path, container
    above |= {container.identity()}
    for name in sorted(container.names(), key=natural):
        if container.is_group(name) and container.group(name).identity() not in above:
            yield from groups(container.group(name), f"{path}{name}/", above)


@cache
def _attribute_names() -> set[str]:
    return {normal(name) for name in RECORD} | {normal(a.name) for op in ops.operators() for a in op.attributes}


def is_attribute(container: Container, name: str) -> bool:
    """Whether a member is one value under an attribute's name, as NPZ keeps its attributes."""
    if normal(name) not in _attribute_names():
        return False
    try:
        container.value(name)
    except InputError:
        return False
    return True


def tensors(container: Container) -> list[str]:
    return sorted((name for name in container.tensors() if not is_attribute(container, name)), key=natural)
