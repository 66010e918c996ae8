"""One line of the report."""

from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    value: float | None  # None if the work broke off
    limit: float | None = None  # A finding without one is a measurement, and cannot fail.
    note: str = ""

    @property
    def has_failed(self) -> bool:
        return self.value is None or (self.limit is not None and not self.value <= self.limit)
