"""Defines the result of one check."""

from typing import NamedTuple


class Finding(NamedTuple):
    """Holds one line of the report: a value, and the most that it may be."""

    name: str
    value: float | None  # None if the work broke off
    limit: float | None = None  # A finding without one is a measurement, and cannot fail.
    note: str = ""

    @property
    def has_failed(self) -> bool:
        if self.value is None:
            return True
        if self.limit is None:
            return False
        return not self.value <= self.limit  # Unlike `>`, this also fails a NaN.
