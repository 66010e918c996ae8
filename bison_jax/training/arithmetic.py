"""About how much arithmetic training needs. Attention's own products are left out."""

from typing import NamedTuple

import jax

from bison_jax import networks
from bison_jax.networks import Network


class Prices(NamedTuple):
    """Floating-point operations for each token, forwards and backwards."""

    source: float
    slot: float
    target: float  # of the vocabulary head

    def of(self, sources: float, slots: float, targets: float) -> float:
        return self.source * sources + self.slot * slots + self.target * targets


def prices(network: Network) -> Prices:
    """A weight costs 6 operations for each token that it meets, and 2 if it is frozen."""
    shapes = networks.shapes(network)

    def in_layers(part: str | None = None) -> int:
        leaves = jax.tree.leaves_with_path(shapes.get(part, {}) if part else shapes)
        return sum(x.size for path, x in leaves if "layer_" in jax.tree_util.keystr(path))

    head = 6 * network.config.width * network.config.vocab_size
    if encoder := 6 * in_layers("encoder") + 2 * in_layers("frozen"):
        return Prices(encoder, 6 * in_layers("decoder"), head)
    return Prices(6 * in_layers(), 6 * in_layers(), head)
