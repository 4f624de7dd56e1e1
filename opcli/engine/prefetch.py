"""Remote prefetch: a table that lies in row ranges elsewhere takes the place of a local one."""

from opcli.engine.bind import Binding, check_beside
from opcli.engine.names import Member
from opcli.errors import InputError
from opcli.ops.job import Job
from opcli.storage.files import parse
from opcli.storage.remote import is_url
from opcli.storage.source import Source


def _rejoined(places: list[str]) -> list[str]:
    """A comma in a URL's query does not begin another shard."""
    joined = places[:1]
    for place in places[1:]:
        if is_url(joined[-1]) and "?" in joined[-1] and not is_url(place) and not parse(place).path.exists():
            joined[-1] += "," + place
        else:
            joined.append(place)
    return joined


def open_shards(job: Job, binding: Binding) -> dict[str, Source]:
    """The sharded table under its name, if `epmap` is given. The attributes become what may be recorded."""
    name = next((tensor.name for tensor in job.operator.inputs if tensor.sharded), None)
    if name is None:
        return {}
    places, tables, sections, wanted = map(
        job.attrs.get, ("epmap", "table_names", "height_sections", "remote_prefetch")
    )
    if not places:
        if wanted or tables or sections:
            raise InputError(f"remote prefetch needs --epmap, which names the shards of {name}")
        return {}
    if wanted is False:
        raise InputError("--epmap asks for remote prefetch, and --no-remote-prefetch forbids it")
    from opcli.storage.shards import Sharded, open_shard

    places, tables = _rejoined(places), tables or [name]
    tables = tables * len(places) if len(tables) == 1 else tables
    for flag, values in (("--table-names", tables), ("--height-sections", sections or places)):
        if len(values) != len(places):
            raise InputError(f"{flag} has {len(values)} entries, but --epmap names {len(places)} shards")
    shards = [open_shard(place, table, binding.files) for place, table in zip(places, tables, strict=True)]
    for shard in shards:
        check_beside(Member(shard.container, shard.name), name, binding.absent())
    for shard, section in zip(shards, sections or (), strict=False):
        if section != str(shard.source.rows):
            raise InputError(f"{shard.source.label} has {shard.source.rows} rows, but --height-sections says {section}")
    job.attrs["epmap"], job.attrs["table_names"] = [shard.place for shard in shards], tables
    job.attrs["height_sections"] = [shard.source.rows for shard in shards]
    job.attrs["remote_prefetch"] = True
    job.attrs["is_sparse"] = True
    return {name: Sharded(name, shards)}
