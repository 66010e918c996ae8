"""What is imported only when it is used: a user's own function, or a package that may be absent."""

import functools
import importlib
import logging
import os
import pkgutil
import sys
from typing import Any

from bison_jax.errors import UserError, first_line

_log = logging.getLogger(__name__)


def needed(name: str, use: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0].replace("_", "-")
        cure = (
            f"Install bison_jax with its {extra} extra" if extra else f"Run: pip install {package}"
        )
        raise UserError(f"{use} needs {package} ({first_line(error)}). {cure}") from error


@functools.cache
def optional(name: str, output: str) -> Any:
    """None, with one warning, where the package is absent."""
    try:
        return needed(name, output)
    except UserError as error:
        _log.warning("Skipping what cannot be done here. %s", error)
        return None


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
