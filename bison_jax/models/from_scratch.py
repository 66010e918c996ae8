"""A start for an encoder that has no pretraining: its first layer attends to neighbours.

All placeholders are one token, and their positions depend on the source's length. So a slot can
tell that it is the first only by seeing [SEP] next to it. With unrelated position embeddings that
has to be learnt for each length alone, and until then every slot gives the commonest token.
"""

import numpy as np

from bison_jax.models import layers
from bison_jax.models.layers import Params

_AMPLITUDE = 0.04  # about twice the deviation of the words' embeddings
_LIKENESS = 0.7  # how much of a token's own state its query and its key keep


def with_nearness(params: Params) -> Params:
    """Positions become sinusoids, and the first layer's queries match keys that are like them."""
    if "positions" not in params or "layer_0" not in params:  # Rotary positions are relative.
        return params
    rows, width = params["positions"]["embedding"].shape
    table = _AMPLITUDE * np.asarray(layers.sinusoids(np.arange(rows), width + width % 2))
    attention = dict(params["layer_0"]["attention"])
    for part in ("query", "key"):
        weight = attention[part]["weight"]
        identity = np.eye(len(weight), dtype=weight.dtype)
        attention[part] = attention[part] | {"weight": weight + _LIKENESS * identity}
    return params | {
        "positions": {"embedding": table[:, :width]},
        "layer_0": params["layer_0"] | {"attention": attention},
    }
