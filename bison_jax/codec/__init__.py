"""A codec turns a model's texts into tokens, and back. No JAX here."""

from bison_jax.codec import formed, marked, spelled
from bison_jax.codec.base import Codec

# The first that `suits` a model's settings is taken.
CODECS: list[type[Codec]] = [
    formed.Formed,
    marked.Marked,
    spelled.Spelled,
]
