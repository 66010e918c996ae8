"""These are the public functions. Each imports JAX only when it is called and needs it."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bison_jax.config import ORDERS, Config
from bison_jax.errors import check_choice
from bison_jax.training import configs

if TYPE_CHECKING:
    from bison_jax.inference.model import Model


def get_config(name: str | os.PathLike[str]) -> Config:
    """Returns a shipped config (`dd`, `sharc`, `pairs`, ...), a Python file's or a workdir's."""
    return configs.read(os.fspath(name))


def train_and_evaluate(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains into `workdir`, or resumes there, and returns {"dev": scores, "test": scores}.

    A split that was not scored is left out.
    """
    started = time.monotonic()
    from bison_jax.training.run import train

    return train(config, workdir, started=started)


def fit(
    pairs: Any,
    minutes: float = configs.USUAL_MINUTES,
    *,
    workdir: str | os.PathLike[str] | None = None,
    source: str | None = None,
    target: str | None = None,
    fields: str | Sequence[str] | None = None,
    lists: str | None = None,
    dev: Any = None,
    update: str | os.PathLike[str] | None = None,
    keep_empty_targets: bool = False,
    order: str | None = None,
) -> "Model":
    """Trains the best model that this machine can in this many minutes, and logs how good it is.

    `pairs` and `dev` are a path, a list of pairs or of dicts, a DataFrame or a Dataset. `source`
    and `target` name columns, or `fields` those that make up a record. `lists="answer"` takes a
    list of texts as one answer. `update` names a run that is to keep what it knew. With
    `keep_empty_targets`, an empty target means that the right answer is nothing. With
    `order="any"` the model looks ahead, and is not bound to write from left to right.
    """
    started = time.monotonic()
    from bison_jax.training import fitting

    settings: dict[str, object] = {
        "data.source": source,
        "data.target": target,
        "data.fields": fields,
        "data.lists": lists,
        "data.keep_empty_targets": keep_empty_targets or None,  # None leaves it to a parent.
    }
    if order is not None:
        check_choice("order", order, ORDERS)
        settings |= ORDERS[order]
    rows = {"train": pairs, "dev": dev}
    trained = fitting.train(rows, settings, minutes, workdir, update, started)
    return load(trained)


def load(model: str | os.PathLike[str]) -> "Model":
    """Opens a trained model: its folder, the workdir that holds it, or a hub name."""
    from bison_jax.inference.saved_model import find_model

    return find_model(model).load()
