"""BiSon in JAX: fine-tune BERT to write by uncovering placeholders.

The names in `__all__` are the public interface; the modules below are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bison_jax import runtime
from bison_jax.api import fit, get_config, load, train_and_evaluate
from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

__version__ = runtime.VERSION
__all__ = [
    "Config",
    "Generation",
    "Model",
    "UserError",
    "fit",
    "get_config",
    "load",
    "train_and_evaluate",
]


def __getattr__(name: str) -> Any:
    # It needs JAX, which `--help` and scoring should not wait for.
    if name == "Model":
        return importlib.import_module("bison_jax.inference.model").Model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
