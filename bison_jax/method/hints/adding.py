"""Every pass gets its hints here."""

from collections.abc import Sequence

import jax.numpy as jnp

from bison_jax.method.hints.base import Hint, SourceWithStates
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.sequence import EncoderInput
from bison_jax.models.layers import Params, Tokens, TransformerConfig
from bison_jax.text.codes import token_of


def add_hints(
    hints: Sequence[Hint],
    config: TransformerConfig,
    params: Params,
    inputs: EncoderInput,
    source: SourceWithStates,
    open_tracks: Tracks,  # of the open slots
    placeholder: int,
) -> Tokens:
    """Returns the input's tokens without their forms, and with the sum of all their hints."""
    codes = inputs.tokens.ids
    tokens = inputs.tokens._replace(ids=token_of(codes))

    for hint in hints:
        embeddings = hint.for_tokens(config, params, codes)
        if embeddings is not None:
            tokens = tokens.with_hints(embeddings, start=0)

    if inputs.has_source:
        for hint in hints:
            embeddings = hint.for_source(config, params, source.codes)
            if embeddings is not None:
                tokens = tokens.with_hints(embeddings, start=0)

    if inputs.open_count:
        is_covered = codes[:, inputs.first_open :, None] == placeholder
        for hint in hints:
            embeddings = hint.for_placeholders(config, params, source, open_tracks[hint.name])
            if embeddings is not None:
                embeddings = jnp.where(is_covered, embeddings, 0)
                tokens = tokens.with_hints(embeddings, start=inputs.first_open)

    return tokens
