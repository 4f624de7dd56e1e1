"""Remote prefetch: a table that lies in row ranges elsewhere takes the place of a local one."""

from opcli.errors import InputError
from opcli.ops.job import Job
from opcli.storage.files import Files
from opcli.storage.source import Source


def open_shards(job: Job, files: Files) -> dict[str, Source]:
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

    tables = tables or [name]
    tables = tables * len(places) if len(tables) == 1 else tables
    for flag, values in (("--table-names", tables), ("--height-sections", sections or places)):
        if len(values) != len(places):
            raise InputError(f"{flag} has {len(values)} entries, but --epmap names {len(places)} shards")
    shards = [open_shard(place, table, files) for place, table in zip(places, tables, strict=True)]
    for shard, section in zip(shards, sections or (), strict=False):
        if section != str(shard.source.rows):
            raise InputError(f"{shard.source.label} has {shard.source.rows} rows, but --height-sections says {section}")
    job.attrs["epmap"], job.attrs["table_names"] = [shard.place for shard in shards], tables
    job.attrs["height_sections"] = [shard.source.rows for shard in shards]
    job.attrs["remote_prefetch"] = True
    job.attrs["is_sparse"] = True
    return {name: Sharded(name, shards)}
