"""A codec turns a model's texts into tokens, and back. It needs no JAX."""

from bison_jax.codec.base import Codec
from bison_jax.codec.formed import FormedCodec
from bison_jax.codec.records import RecordCodec
from bison_jax.codec.spelled import SpelledCodec
from bison_jax.codec.spelled.marked import MarkedCodec
from bison_jax.settings import Settings

# The first that `suits` a model's settings is taken.
CODECS: list[type[Codec]] = [
    RecordCodec,
    FormedCodec,
    MarkedCodec,
    SpelledCodec,
]


def codec_class(settings: Settings) -> type[Codec]:
    """Returns the kind of codec that a model with these settings has."""
    return next(kind for kind in CODECS if kind.suits(settings))
