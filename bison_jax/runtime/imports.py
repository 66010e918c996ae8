"""Imports a user's own function, or a package that may be absent, at the time it is used."""

import functools
import importlib
import logging
import os
import pkgutil
import sys
from typing import Any

from bison_jax.errors import UserError, first_line

_log = logging.getLogger(__name__)


def import_required(name: str, purpose: str, extra: str | None = None) -> Any:
    """Imports a module, or tells the user that `purpose` needs it and how to install it.

    `extra` is the extra of bison_jax that brings the package, if there is one.
    """
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0].replace("_", "-")
        if extra:
            advice = f"Install bison_jax with its {extra} extra"
        else:
            advice = f"Run: pip install {package}"
        raise UserError(f"{purpose} needs {package} ({first_line(error)}). {advice}") from error


@functools.cache
def import_optional(name: str, purpose: str) -> Any:
    """Imports a module. If it is absent, warns once that `purpose` is skipped and returns None."""
    try:
        return import_required(name, purpose)
    except UserError as error:
        _log.warning("Skipping what cannot be done here. %s", error)
        return None


def import_function(path: str, role: str) -> Any:
    """Imports the function at "module:function". An error message calls it `role`."""
    # `python -m` looks in the current folder; the `bison-jax` script should too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise UserError(
            f"Cannot import {role} {path}: {first_line(error)}. Give module:function, "
            "with the module in the current folder or on PYTHONPATH."
        ) from error
