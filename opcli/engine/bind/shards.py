"""Remote prefetch: a table that lies in row ranges elsewhere takes the place of a local one."""

from collections.abc import Mapping
from typing import Any

from opcli.engine.bind.tensors import Binding
from opcli.engine.bind.unhonoured import check_bias
from opcli.errors import InputError, Option
from opcli.ops.declare import EPMAP, HEIGHT_SECTIONS, PREFETCH, REMOTE_PREFETCH, SPARSE, TABLE_NAMES
from opcli.storage.members import Member
from opcli.storage.source import Source


def open_shards(binding: Binding, attrs: Mapping[str, Any]) -> tuple[dict[str, Source], dict[str, Any]]:
    """The sharded table under its name, if shards are named; and the attributes as they may be recorded."""
    operator = binding.request.operator
    name = next((tensor.name for tensor in operator.inputs if tensor.table.sharded), None)
    if name is None:
        return {}, {}
    places, tables, sections, wanted = (attrs[attribute.name] for attribute in PREFETCH)
    if not any(places or ()):
        is_local = places is not None or binding.request.compat  # an empty epmap says so, and is Paddle's default
        if (wanted or tables or sections) and not is_local:
            raise InputError("remote prefetch needs ", Option(EPMAP.name), f", which names the shards of {name}")
        return {}, dict.fromkeys(attribute.name for attribute in PREFETCH)
    if wanted is False:
        raise InputError(
            Option(EPMAP.name), " asks for prefetch, and ", Option(REMOTE_PREFETCH.name, False), " forbids it"
        )
    from opcli.storage.shards import Sharded, open_shard, rejoined

    places = rejoined(places, binding.files)
    tables = tables if tables and len(tables) > 1 else (tables or [name]) * len(places)
    for attribute, values in ((TABLE_NAMES, tables), (HEIGHT_SECTIONS, sections or places)):
        if len(values) != len(places):
            raise InputError(Option(attribute.name), f" has {len(values)} entries, but there are {len(places)} shards")
    shards = [open_shard(place, table, binding.files) for place, table in zip(places, tables, strict=True)]
    for bias in operator.inputs:
        if bias.bias_of == name and bias.name not in binding.members and bias.name not in binding.left_out:
            for shard in shards:
                with shard.fetching():
                    check_bias(binding, bias, Member(shard.container, shard.name))
    for shard, section in zip(shards, sections or (), strict=False):
        if section != str(shard.source.rows):
            raise InputError(
                f"{shard.source.label} has {shard.source.rows} rows, but ",
                Option(HEIGHT_SECTIONS.name),
                f" says {section}",
            )
    found = [shard.place for shard in shards], tables, [shard.source.rows for shard in shards], True
    recorded = {attribute.name: value for attribute, value in zip(PREFETCH, found, strict=True)}
    return {name: Sharded(name, shards)}, recorded | {SPARSE.name: True}
