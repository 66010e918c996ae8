"""The decision head: from [CLS], one of a few fixed answers, or to write. Not in the paper.

Choice 0 is to write, and the fixed answers are numbered from 1.
"""

import csv
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bison_jax.errors import UserError
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime.shapes import Float, Int

WRITE = 0
WEIGHT = 4  # A decision counts as so many tokens in the loss.


def answers_of(setting: str | None) -> tuple[str, ...]:
    """model.decisions is a row of CSV, so an answer with a comma goes in double quotes."""
    if setting is None:
        return ()
    rows = csv.reader(setting.splitlines(), skipinitialspace=True)
    answers = tuple(cell.strip() for row in rows for cell in row)
    if not answers or "" in answers or len(set(map(_key, answers))) < len(answers):
        raise UserError(
            f"model.decisions is {setting!r}. Give different answers, none of them empty, as in "
            "Yes,No,Irrelevant."
        )
    return answers


def choices(answers: Sequence[str], targets: Iterable[str]) -> Int[np.ndarray, "N"]:
    """Letter case and spacing do not make a target another answer."""
    numbers = {_key(answer): number for number, answer in enumerate(answers, 1)}
    return np.array([numbers.get(_key(target), WRITE) for target in targets], np.int32)


def _key(text: str) -> str:
    return " ".join(text.casefold().split())


def init_params(config: TransformerConfig, count: int, key: Array) -> Params:
    weight = 0.02 * jax.random.normal(key, (1 + count, config.width))
    return {"weight": weight, "bias": jnp.zeros(1 + count)}


def logits(params: Params, states: Float[Array, "B H"]) -> Float[Array, "B choices"]:
    own = params["decisions"]
    return jnp.matmul(states, own["weight"].T, precision="highest") + own["bias"]


def losses(params: Params, states: Array, chosen: Int[Array, "B"]) -> Float[Array, "B"]:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, states), chosen)
