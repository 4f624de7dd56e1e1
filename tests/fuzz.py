"""Reads damaged copies of files, with a cap on memory and on the time for each. Usage: fuzz.py TRIALS FILE...

It prints each trial before it starts, and at the end how many copies were read and how many refused.
"""

import json
import random
import resource
import signal
import sys
import zipfile
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from opcli.checks import walk
from opcli.errors import InputError, NotNumbers
from opcli.storage.formats import open_file
from opcli.storage.source import check_written

MEMORY, SECONDS = 1 << 30, 10


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other, size = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 12)
        kind = rng.randrange(8)
        if kind < 3:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 6:
            data[at] = rng.choice([0, 1, 127, 255, data[other]])
        else:
            data[at : at + size * (kind - 6)] = data[other : other + size]
    return data


def write_damaged(original, copy, rng):
    """A checksum would catch nearly all damage, so a checkpoint's pickle is mostly damaged below it."""
    if not zipfile.is_zipfile(original) or rng.random() < 0.3:
        return copy.write_bytes(damaged(original.read_bytes(), rng))
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            target.writestr(name, damaged(source.read(name), rng) if name.endswith(".pkl") else source.read(name))


def read_all(path):
    with closing(open_file(path)) as file:
        for _, group in walk.groups(file):
            for name in group.attributes():
                group.attribute(name)
            for name in group.tensors():
                with suppress(NotNumbers):
                    check_written(source := group.tensor(name))
                    next(source.windows(), None)
                    source.verify()


def main(trials, *paths):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    outcomes = Counter()
    for path in paths:
        for trial in range(int(trials)):
            print(path, trial, flush=True)
            signal.alarm(SECONDS)
            write_damaged(Path(path), Path("damaged"), random.Random(trial))
            try:
                read_all(Path("damaged"))
                outcomes["read"] += 1
            except InputError:
                outcomes["refused"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
