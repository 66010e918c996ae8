"""Records finished work, so that a command that was stopped can go on from there.

The same command asks for the same units of work in the same order. So the journal is read back
for as long as it matches, and the outputs are exactly those of an unbroken run.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from typing import IO, Any

_log = logging.getLogger(__name__)


class Journal:
    """Keeps a JSON line `[checksum, result]` for each unit of work.

    `job_identity` is all that the results depend on, apart from each unit's own key.
    """

    def __init__(self, file: IO[bytes], job_identity: object) -> None:
        self._file = file
        self._job_identity = repr(job_identity).encode()

    def result(self, key: bytes, work: Callable[[], Any]) -> Any:
        """Returns the next recorded result if it is this unit's, and otherwise does the work.

        A new result replaces the rest of the journal. JSON must be able to hold it.
        """
        offset = self._file.tell()
        line = self._file.readline()
        if self._is_entry_for(key, line):
            if offset == 0:
                _log.info("Going on from where the same command was stopped.")
            _, result = json.loads(line)
            return result

        result = work()
        entry = [self._checksum(key, result), result]
        self._file.seek(offset)
        self._file.truncate()
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        return result

    def _is_entry_for(self, key: bytes, line: bytes) -> bool:
        if not line.endswith(b"\n"):  # The journal has ended, or a kill cut its last line short.
            return False
        try:
            checksum, result = json.loads(line)
        except (ValueError, TypeError):
            return False
        return checksum == self._checksum(key, result)

    def _checksum(self, key: bytes, result: object) -> str:
        # It covers the result too, so that one that was changed on disk is worked out again.
        content = self._job_identity + key + json.dumps(result).encode()
        return hashlib.sha256(content).hexdigest()
