"""A record of finished work, from which a command that was stopped goes on.

The same command asks for the same pieces of work in the same order. So the record is read back
for as long as it matches, and the outputs are exactly those of an unbroken run.
"""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable
from typing import IO, Any

_log = logging.getLogger(__name__)


class Journal:
    def __init__(self, file: IO[bytes], purpose: object) -> None:
        """`purpose` is all that the results depend on, beside each piece's own key."""
        self._file, self._purpose = file, repr(purpose).encode()

    def result(self, key: bytes, work: Callable[[], Any]) -> Any:
        """From the record, or else worked out and added to it. JSON must be able to hold it."""

        def name(result: object) -> str:
            """It vouches for the result too, so one that was changed is worked out again."""
            return hashlib.sha256(self._purpose + key + json.dumps(result).encode()).hexdigest()

        start = self._file.tell()
        with contextlib.suppress(ValueError, TypeError):  # A kill may have cut the last line short.
            recorded, result = json.loads(line := self._file.readline())
            if recorded == name(result) and line.endswith(b"\n"):
                if start == 0:
                    _log.info("Going on from where the same command was stopped.")
                return result
        result = work()
        self._file.seek(start)
        self._file.truncate()
        self._file.write(json.dumps([name(result), result]).encode() + b"\n")
        self._file.flush()
        return result
