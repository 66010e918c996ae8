"""Array types that show their shape, as in `Int[Array, "B T"]`. Nothing checks the shape.

B rows, S source tokens, T slots, K slots or tokens that are read, L tokens of a whole sequence,
E entries that can be attended to, H width, V vocabulary. An axis marked # may have the size 1.
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import TypeVar

Tree = TypeVar("Tree")  # any nest of arrays

__all__ = ["Bool", "Float", "Int", "Tree"]
