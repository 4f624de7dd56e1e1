"""The columns of an output that is a table: the results, and what `--carry` brings along from the input."""

import math
from collections.abc import Iterator

from opcli.engine.plan.program import ROW, SEQUENCE
from opcli.engine.prepare import Prepared
from opcli.engine.run.blocks import Bound
from opcli.errors import InputError, NotNumbers, Option
from opcli.storage.container import Container, Values
from opcli.storage.frame import Frame, Place
from opcli.storage.members import listing
from opcli.storage.offsets import Regular, Sequences, checked_levels
from opcli.storage.spelling import Form

BY_ROW = Place(is_by_row=True)


def _results(bound: Bound) -> dict[str, Place]:
    outputs = bound.program.outputs
    places = {
        name: Place(slot.tensor.role is ROW)
        for name, slot in outputs.items()
        if slot.tensor.role in (ROW, SEQUENCE) and not bound.job.is_scattered(slot)
    }
    if others := [name for name in outputs if name not in places]:
        fix = (", or ", Option("outputs", ",".join(places))) if places else ()
        problem = f"a table has no place for {' or '.join(others)}, which goes neither by rows nor by sequences. "
        raise InputError(problem, "Choose another format", *fix)
    return places


def _axes(lead: tuple[int, ...]) -> list[Sequences]:
    """The leading axes as levels, innermost first."""
    return [Regular(math.prod(lead[:axis]), lead[axis]) for axis in range(len(lead) - 1, 0, -1)]


def _places(prepared: Prepared, is_by_sequence: bool) -> Iterator[tuple[int, Place]]:
    """What a carried column may have a value for, each with their number. The table's own rows come first."""
    inputs, bound = prepared
    job = bound.job
    levels: list[Sequences] = [*bound.lod[::-1]] or _axes(job.lead)
    if is_by_sequence:
        yield from ((level.sequences, Place(False, levels[1 : at + 1])) for at, level in enumerate(levels))
    yield job.rows, BY_ROW
    # Packed documents lie within the rows of a batch, or within the lists of a table.
    data = inputs.stored.get(bound.program.operator.inputs[0].name)
    lists = data.lod if data and len(job.lead) == 1 else []
    stored = checked_levels("", job.rows, [(level, Form.OFFSETS) for level in lists])
    for chain in levels, _axes(job.lead), stored[::-1]:
        yield from ((level.sequences, Place(True, chain[: at + 1])) for at, level in enumerate(chain))


def _holder(prepared: Prepared, name: str) -> tuple[Container, str] | None:
    return next(filter(None, (container.locate(name) for container in prepared.inputs.containers)), None)


def _values(prepared: Prepared, name: str) -> Values:
    """A checkpoint keeps a list of texts as an attribute."""
    containers = prepared.inputs.containers
    if (found := _holder(prepared, name)) and not found[0].is_group(found[1]):
        return found[0].values(found[1])
    for container in containers:
        if name in container.attributes() and isinstance(texts := container.attribute(name), list):
            return Values(len(texts), [[None if each is None else str(each) for each in texts]].__iter__)
    names = [each for container in containers for each in container.tensors()]
    raise InputError(Option("carry", name), f": there is no such column or tensor. There is: {listing(names)}")


def _by_row(prepared: Prepared, name: str) -> Values | None:
    """A tensor with the data's leading axes, or a list column that has as many values as there are rows."""
    lead = prepared.bound.job.lead
    try:
        source = found[0].tensor(found[1]) if (found := _holder(prepared, name)) else None
    except NotNumbers:
        return None
    for each in (source, source.ragged()) if source else ():
        if each.shape[: len(lead)] == lead and (len(lead) > 1 or each.lod):
            return Values.of(each.merged(len(lead)))
    return None


def _is_beside_lists(prepared: Prepared, name: str) -> bool:
    """Whether it is a column of the table in which the data is a list column, and so has a value for each list."""
    inputs = prepared.inputs
    data = prepared.bound.program.operator.inputs[0].name
    found = _holder(prepared, name)
    is_listed = data in inputs.members and inputs.stored[data].storage == "column" and bool(inputs.stored[data].lod)
    return is_listed and found is not None and found[0] is inputs.members[data].container


def _carried(prepared: Prepared, name: str, is_by_sequence: bool) -> tuple[Place, Values]:
    values = _values(prepared, name)
    places = list(_places(prepared, is_by_sequence))
    if _is_beside_lists(prepared, name):
        places.remove((prepared.bound.job.rows, BY_ROW))
    place = next((place for count, place in places if count == values.rows), None)
    by_row = _by_row(prepared, name) if place is None or place.groups else None
    if by_row:
        return BY_ROW, by_row
    if place is None:
        counts = " or ".join(f"{count:,}" for count in sorted({count for count, _ in places}))
        raise InputError(Option("carry", name), f": it has {values.rows:,} values, and the table has room for {counts}")
    return place, values


def frame_of(prepared: Prepared) -> Frame:
    """A level of the LoD that the table's rows and lists do not show becomes a column of its sequences' numbers."""
    bound = prepared.bound
    results = _results(bound)
    is_by_sequence = not all(place.is_by_row for place in results.values())
    carried: dict[str, tuple[Place, Values | None]] = {}
    for name in bound.request.carry:
        carried[name] = _carried(prepared, name, is_by_sequence)
    levels = bound.lod[:-1] if is_by_sequence else bound.lod
    for number in range(len(levels)) if any(slot.tensor.lod for slot in bound.program.outputs.values()) else ():
        carried.setdefault(f"LoD{number}Sequence", (Place(not is_by_sequence, levels[number:][::-1]), None))
    for name in carried.keys() & results.keys():
        raise InputError(Option("carry", name), ": a result has that name too. Rename the column")
    return Frame(bound.job.rows, bound.cuts if is_by_sequence else None, results, carried)
