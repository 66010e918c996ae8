"""Separates the weights that train from those that are fixed.

Fixed weights stay out of the gradient, the optimiser and the checkpoints. They are frozen layers,
the matrices that LoRA updates (Hu et al., 2022), what a kind of model never trains, and the
embeddings of tokens that no example uses. The embeddings of rare tokens are among the weights that
train, but the optimiser holds them still.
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

_FlatParams = dict[tuple[str, ...], np.ndarray]

_EMBEDDING_PARTS = ("words", "positions", "segments", "norm", "widen")  # all below the layers
_EMBEDDINGS_PATH = ("words", "embedding")
_ADDED_EMBEDDINGS_PATH = ("words", "new")  # the rows of a frozen table that train even so


class SplitParams(NamedTuple):
    """Holds a network's parameters, divided by whether they train."""

    trained: Params
    fixed: Params  # The train step reads these too.
    # Where the two above have only the rows of the used tokens, this has the rows of all tokens.
    whole_tables: Params


@dataclass(frozen=True)
class Trainable:
    """Says which weights train, and splits and merges parameters accordingly."""

    frozen: tuple[str, ...] = ()  # top-level parts of the parameters, such as "layer_0"
    # With a LoRA rank, each matrix of the other layers is fixed, and `up @ down` is added to it.
    rank: int = 0
    tokens: np.ndarray | None = None  # the tokens that are used, ascending; None is all
    # This many rows at the end of a frozen table belong to added tokens, and train even so.
    added_rows: int = 0
    is_held: np.ndarray | None = None  # for each used token, whether its rows stay as they are

    @classmethod
    def from_config(
        cls,
        config: Config,
        network: Network,
        tokens: np.ndarray | None = None,
        is_rare: np.ndarray | None = None,  # [V]
    ) -> "Trainable":
        is_held = is_rare
        if is_rare is not None and tokens is not None:
            is_held = is_rare[tokens]

        rank = config.model.lora_rank
        freeze = config.train.freeze or "nothing"
        if freeze == "nothing" and not rank:
            return cls(network.frozen, tokens=tokens, is_held=is_held)

        # LoRA freezes the embeddings, and so does every value of train.freeze.
        layer_count = _frozen_layer_count(freeze, network.config.layers)
        layers = [f"layer_{index}" for index in range(layer_count)]
        return cls(
            frozen=(*network.frozen, *_EMBEDDING_PARTS, *layers),
            rank=rank,
            tokens=tokens,
            added_rows=_added_token_count(network, tokens),
            is_held=is_held,
        )

    @property
    def is_everything(self) -> bool:
        """Tells whether all weights train, so that a checkpoint has them all."""
        return not self.frozen and not self.rank and self.tokens is None

    def split(self, params: Params, seed: int) -> SplitParams:
        """Divides the parameters, and adds LoRA's updates, which start at zero."""
        trained: _FlatParams = {}
        fixed: _FlatParams = {}
        whole_tables: Params = {}

        # 1. Keep only the rows of the used tokens, and a table that gives each token's row.
        if self.tokens is not None:
            whole_tables = masked_lm.head_params(params)
            row_of_token = np.zeros(len(params["head"]["bias"]), np.int32)
            row_of_token[self.tokens] = range(len(self.tokens))
            fixed[(masked_lm.TOKEN_ROWS,)] = row_of_token
            params = masked_lm.map_token_tables(params, lambda rows: rows[self.tokens])

        # 2. Sort each weight into one of the two. LoRA's random draws follow the sorted paths.
        random = np.random.default_rng(seed)
        for path, weight in sorted(flatten_dict(params).items()):
            part = path[0]
            if part in self.frozen:
                fixed[path] = weight
            elif self.rank > 0 and part.startswith("layer_"):
                fixed[path] = weight
                if path[-1] == "weight":
                    trained |= self._initial_lora_update(path[:-1], weight, random)
            else:
                trained[path] = weight

        # 3. Take the added tokens' rows out of the frozen table.
        if self.added_rows:
            table = fixed[_EMBEDDINGS_PATH]
            fixed[_EMBEDDINGS_PATH] = table[: -self.added_rows]
            trained[_ADDED_EMBEDDINGS_PATH] = table[-self.added_rows :]

        return SplitParams(unflatten_dict(trained), unflatten_dict(fixed), whole_tables)

    def merge(self, params: SplitParams) -> Params:
        """Undoes `split`, and returns the parameters of an ordinary network."""
        merged = _with_lora_updates_added(join_params(params.trained, params.fixed))
        if self.tokens is None:
            return merged

        def put_back(used_rows: np.ndarray, all_rows: np.ndarray) -> np.ndarray:
            all_rows = all_rows.copy()
            all_rows[self.tokens] = used_rows
            return all_rows

        del merged[masked_lm.TOKEN_ROWS]
        return masked_lm.map_token_tables(merged, put_back, params.whole_tables)

    def _initial_lora_update(
        self, module_path: tuple[str, ...], matrix: np.ndarray, random: np.random.Generator
    ) -> _FlatParams:
        outputs, inputs = matrix.shape
        down = random.normal(0, inputs**-0.5, (self.rank, inputs)).astype(np.float32)
        up = np.zeros((outputs, self.rank), np.float32)
        return {(*module_path, "update", "down"): down, (*module_path, "update", "up"): up}


def is_of_the_encoder(part: str) -> bool:
    """Tells whether a top-level part of the parameters is a layer or lies below them."""
    return part.startswith("layer_") or part in _EMBEDDING_PARTS


def join_params(trained: Params, fixed: Params) -> Params:
    """Returns the parameters as the train step runs them, with each update beside its matrix."""
    params = flatten_dict(fixed) | flatten_dict(trained)
    added_rows = params.pop(_ADDED_EMBEDDINGS_PATH, None)
    if added_rows is not None:
        arrays = added_rows.__array_namespace__()  # JAX in the train step, and NumPy on the host
        params[_EMBEDDINGS_PATH] = arrays.concat([params[_EMBEDDINGS_PATH], added_rows])
    return unflatten_dict(params)


def _frozen_layer_count(freeze: str, layer_count: int) -> int:
    """Returns how many of the lower layers this value of train.freeze freezes."""
    if freeze in ("nothing", "embeddings"):
        return 0
    if freeze not in [str(count) for count in range(layer_count + 1)]:
        raise UserError(
            f"train.freeze cannot be {freeze!r}. Give embeddings, or how many of the "
            f"{layer_count} layers to freeze with them."
        )
    return int(freeze)


def _added_token_count(network: Network, used_tokens: np.ndarray | None) -> int:
    """Counts the used tokens that the backbone lacks. They are the last of the vocabulary."""
    if not network.has_forms:
        return 0
    if used_tokens is None:
        used_tokens = np.arange(network.config.vocab_size)
    is_added = used_tokens >= network.description[marks.FIRST_KEY]
    return int(is_added.sum())


def _with_lora_updates_added(params: Params) -> Params:
    """Returns the parameters with each LoRA update added into its matrix."""
    merged = dict(params)
    if "update" in merged:
        update = merged.pop("update")
        merged["weight"] = merged["weight"] + update["up"] @ update["down"]
        return merged
    for name, child in params.items():
        if isinstance(child, dict):
            merged[name] = _with_lora_updates_added(child)
    return merged
