"""Training a part of the weights: frozen lower layers, and LoRA (Hu et al., 2022).

What does not train stays out of the gradient, the optimiser and the checkpoints.
"""

from dataclasses import dataclass

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.kinds.bison import ADDED_PARTS
from bison_jax.models.layers import Params

_ALWAYS_TRAINED = ("final_norm", "head", *ADDED_PARTS)


@dataclass(frozen=True)
class Trained:
    frozen_layers: int | None = None  # with the embeddings below them; None freezes neither
    rank: int = 0  # With one, each matrix of the other layers gains an update `up @ down`.

    @classmethod
    def of(cls, config: Config, layers: int) -> "Trained":
        rank, text = config.model.lora_rank, config.train.freeze or "nothing"
        choices = {"nothing": 0 if rank else None, "embeddings": 0}
        choices |= {str(count): count for count in range(layers + 1)}
        if text not in choices:
            raise UserError(
                f"train.freeze cannot be {text!r}. Give embeddings, or how many of the {layers} "
                "layers to freeze with them."
            )
        return cls(choices[text], rank)

    def split(self, params: Params, seed: int) -> tuple[Params, Params]:
        """What trains, and what is fixed. Updates start at zero."""
        if self.frozen_layers is None:
            return params, {}
        random = np.random.default_rng(seed)
        trained, fixed = dict[tuple[str, ...], np.ndarray](), dict[tuple[str, ...], np.ndarray]()
        for path, x in sorted(flatten_dict(params).items()):
            part, _, number = path[0].partition("layer_")
            is_open = not part and int(number) >= self.frozen_layers
            trains = part in _ALWAYS_TRAINED or (is_open and not self.rank)
            (trained if trains else fixed)[path] = x
            if is_open and self.rank and path[-1] == "weight":
                down = random.normal(0, x.shape[1] ** -0.5, (self.rank, x.shape[1]))
                trained[*path[:-1], "update", "down"] = down.astype(np.float32)
                trained[*path[:-1], "update", "up"] = np.zeros((x.shape[0], self.rank), np.float32)
        return unflatten_dict(trained), unflatten_dict(fixed)


def is_asked_for(config: Config) -> bool:
    return bool(config.model.lora_rank) or config.train.freeze not in (None, "nothing")


def joined(trained: Params, fixed: Params) -> Params:
    """As a training step runs them, with each update beside its matrix."""
    return unflatten_dict(flatten_dict(fixed) | flatten_dict(trained)) if fixed else trained


def merged(params: Params) -> Params:
    """With each update added into its matrix, so that the network is an ordinary one."""
    if "update" in params:
        rest, update = {k: x for k, x in params.items() if k != "update"}, params["update"]
        return rest | {"weight": rest["weight"] + update["up"] @ update["down"]}
    return {key: merged(x) if isinstance(x, dict) else x for key, x in params.items()}
