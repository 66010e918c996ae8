"""A codec turns a model's texts into tokens, and back. No JAX here."""

from bison_jax.codec import formed, marked, spelled
from bison_jax.codec.base import Codec
from bison_jax.settings import Settings

# The first that `suits` a model's settings is taken.
CODECS: list[type[Codec]] = [
    formed.Formed,
    marked.Marked,
    spelled.Spelled,
]


def codec_class(settings: Settings) -> type[Codec]:
    """Returns the kind of codec that a model with these settings has."""
    return next(kind for kind in CODECS if kind.suits(settings))
