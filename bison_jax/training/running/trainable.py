"""Which weights train. The others stay out of the gradient, the optimiser and the checkpoints.

They are frozen layers, the matrices that LoRA updates (Hu et al., 2022), what a kind of model never
trains, and the embeddings of tokens that no example uses. Those of rare tokens are held still.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.method.network import Network
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params
from bison_jax.text import marks

_EMBEDDINGS = ("words", "positions", "segments", "norm", "widen")  # the parts below the layers
_WORDS, _NEW_WORDS = ("words", "embedding"), ("words", "new")


class Shares(NamedTuple):
    trained: Params
    fixed: Params  # The train step reads these too.
    whole_tables: Params  # of the tokens, where those above have only the rows that are used


@dataclass(frozen=True)
class Trainable:
    frozen: tuple[str, ...] = ()  # parts of the parameters
    rank: int = 0  # With one, each matrix of the other layers is fixed, and gains `up @ down`.
    tokens: np.ndarray | None = None  # those that are used, ascending; None is all
    new_rows: int = 0  # The last so many of a frozen table are of added tokens, and train even so.
    is_held: np.ndarray | None = None  # for each of those, whether its rows stay as they are

    @classmethod
    def of(
        cls,
        config: Config,
        network: Network,
        tokens: np.ndarray | None = None,
        is_rare: np.ndarray | None = None,  # [V]
    ) -> "Trainable":
        is_held = is_rare if is_rare is None or tokens is None else is_rare[tokens]
        rank, text = config.model.lora_rank, config.train.freeze or "nothing"
        if text == "nothing" and not rank:
            return cls(network.frozen, tokens=tokens, is_held=is_held)
        counts = {"nothing": 0, "embeddings": 0}
        counts |= {str(count): count for count in range(network.config.layers + 1)}
        if text not in counts:
            raise UserError(
                f"train.freeze cannot be {text!r}. Give embeddings, or how many of the "
                f"{network.config.layers} layers to freeze with them."
            )
        used = np.arange(network.config.vocab_size) if tokens is None else tokens
        new_rows = (
            int((used >= network.description[marks.FIRST_KEY]).sum()) if network.has_forms else 0
        )
        layers = (f"layer_{number}" for number in range(counts[text]))
        return cls((*network.frozen, *_EMBEDDINGS, *layers), rank, tokens, new_rows, is_held)

    @property
    def is_everything(self) -> bool:
        return not (self.frozen or self.rank) and self.tokens is None

    def split(self, params: Params, seed: int) -> Shares:
        """LoRA's updates start at zero."""
        random, whole_tables = np.random.default_rng(seed), {}
        trained, fixed = dict[tuple[str, ...], np.ndarray](), dict[tuple[str, ...], np.ndarray]()
        if self.tokens is not None:
            whole_tables = masked_lm.head_params(params)
            fixed[masked_lm.TOKEN_ROWS,] = np.zeros(len(params["head"]["bias"]), np.int32)
            fixed[masked_lm.TOKEN_ROWS,][self.tokens] = range(len(self.tokens))
            params = masked_lm.with_token_rows(params, lambda rows: rows[self.tokens])
        for path, x in sorted(flatten_dict(params).items()):
            is_frozen = path[0] in self.frozen
            has_lora = self.rank > 0 and path[0].startswith("layer_") and not is_frozen
            (fixed if is_frozen or has_lora else trained)[path] = x
            if has_lora and path[-1] == "weight":
                down = random.normal(0, x.shape[1] ** -0.5, (self.rank, x.shape[1]))
                trained[*path[:-1], "update", "down"] = down.astype(np.float32)
                trained[*path[:-1], "update", "up"] = np.zeros((x.shape[0], self.rank), np.float32)
        if self.new_rows:
            table = fixed[_WORDS]
            fixed[_WORDS], trained[_NEW_WORDS] = table[: -self.new_rows], table[-self.new_rows :]
        return Shares(unflatten_dict(trained), unflatten_dict(fixed), whole_tables)

    def merge(self, shares: Shares) -> Params:
        """The parameters of an ordinary network."""

        def put(used: np.ndarray, rows: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[self.tokens] = used
            return rows

        params = _with_updates_added(joined(shares.trained, shares.fixed))
        if self.tokens is None:
            return params
        del params[masked_lm.TOKEN_ROWS]
        return masked_lm.with_token_rows(params, put, shares.whole_tables)


def joined(trained: Params, fixed: Params) -> Params:
    """As the train step runs them, with each update beside its matrix."""
    params = flatten_dict(fixed) | flatten_dict(trained)
    if (new := params.pop(_NEW_WORDS, None)) is not None:
        params[_WORDS] = new.__array_namespace__().concat([params[_WORDS], new])
    return unflatten_dict(params)


def _with_updates_added(params: Params) -> Params:
    if "update" in params:
        rest, update = {k: x for k, x in params.items() if k != "update"}, params["update"]
        return rest | {"weight": rest["weight"] + update["up"] @ update["down"]}
    return {k: _with_updates_added(x) if isinstance(x, dict) else x for k, x in params.items()}
