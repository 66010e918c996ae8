"""Keeps the folder of the published data sets, and downloads each one when it is first used."""

import hashlib
import http.client
import logging
import os
import urllib.request
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bison_jax.data import archives
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.storage import cache_folder

_log = logging.getLogger(__name__)

_MAX_ARCHIVE_BYTES = 2**28
_TIMEOUT_SECONDS = 30
_MAX_REASON_LENGTH = 160  # characters, in the message about a failed download


class Address(NamedTuple):
    """Says where a zip archive can be downloaded, and which hash it must have."""

    url: str
    sha256: str


def folder_of(data_set: str) -> Path:
    root = os.environ.get("BISON_DATA_DIR") or cache_folder() / "data"
    return Path(os.path.expanduser(root)) / data_set


def locate(data_set: str, name: str, addresses: Sequence[Address]) -> str:
    """Returns the data set's folder, once it holds the file `name`, extracted or in an archive.

    If the file is not there yet, the addresses are tried in turn.
    """
    folder = folder_of(data_set)
    if archives.contains_file(folder, name):
        return str(folder)
    failures = []
    for url, sha256 in addresses:
        _log.info("Downloading %s from %s", data_set, url)
        # The archive is named by its hash, so that no file of the user's is ever replaced.
        path = folder / f"{data_set}-{sha256[:8]}.zip"
        try:
            _fetch(url, sha256, path)
            return str(folder)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"  {url}: {first_line(error)[:_MAX_REASON_LENGTH]}")
    raise UserError(
        f"{name} is not in {folder}, and it could not be downloaded:\n"
        + "\n".join(failures)
        + f"\nFetch one of these archives by hand and put it, zipped or extracted, in {folder}."
    )


def _fetch(url: str, sha256: str, path: Path) -> None:
    """Downloads an archive to `path`. It has only a few megabytes, so it is held in memory."""
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        content = response.read(_MAX_ARCHIVE_BYTES)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError("its SHA256 hash is not that of the published archive")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique, since each host of a run may fetch its own copy into one folder.
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
