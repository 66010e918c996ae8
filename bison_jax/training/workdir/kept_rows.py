"""A run on pairs keeps its rows in its workdir, as they were read and split.

They are the one record that an update trains on, whatever becomes of the user's files. They stay
out of `model/`, which is the folder that gets handed on.
"""

import contextlib
import gzip
import json
import zlib

from etils import epath

from bison_jax.data.examples import Example
from bison_jax.runtime import hosts, storage
from bison_jax.tasks.splits import Splits

FILE = "rows.jsonl.gz"

_QUICKEST_COMPRESSION = 1
_CHUNK_BYTES = 2**24
# A copy to Drive that was cut off raises one of these. A fault of the connection does not.
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error)


def write(folder: epath.Path, splits: Splits) -> None:
    """Writes a line for each row, with its split and those of its fields that are set."""
    with (
        storage.replacing(folder / FILE) as partial,
        gzip.open(partial, "wt", _QUICKEST_COMPRESSION, encoding="ascii") as file,
    ):
        for split, rows in splits.items():
            for row in rows:
                fields = {name: value for name, value in row._asdict().items() if value is not None}
                file.write(json.dumps({"split": split} | fields) + "\n")


@hosts.on_first
def read(workdir: epath.Path) -> Splits:
    """Returns the rows. There are none if the file is missing or damaged."""
    if not (workdir / FILE).exists():
        return {}
    splits: Splits = {}
    try:
        with (
            (workdir / FILE).open("rb") as packed,
            gzip.open(packed, "rt", encoding="ascii") as file,
        ):
            for line in file:
                fields = json.loads(line)
                split = fields.pop("split")
                splits.setdefault(split, []).append(Example(**fields))
    except (*_DAMAGE, AttributeError, KeyError, TypeError, ValueError):
        return {}
    return splits


def is_whole(workdir: epath.Path) -> bool:
    """Tells by the file's checksum whether the rows are there, without holding them in memory."""
    if not (workdir / FILE).exists():
        return False
    with (
        contextlib.suppress(*_DAMAGE),
        (workdir / FILE).open("rb") as packed,
        gzip.open(packed) as file,
    ):
        while file.read(_CHUNK_BYTES):
            pass
        return file.tell() > 0
    return False
