"""A user's own function, named as module:function."""

import os
import pkgutil
import sys
from typing import Any

from bison_jax.errors import UserError, first_line


def import_function(path: str, what: str) -> Any:
    # `python -m` looks in the current folder; the `bison-jax` script should too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise UserError(
            f"Cannot import {what} {path}: {first_line(error)}. Give module:function, "
            "with the module in the current folder or on PYTHONPATH."
        ) from error
