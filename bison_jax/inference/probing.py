"""Single passes over partly covered outputs: what the model predicts, and what it draws on."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.data.batches import Padded, pad
from bison_jax.errors import UserError
from bison_jax.inference import program
from bison_jax.inference.generation import Generation
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.base import Network
from bison_jax.kinds.bison import Bison
from bison_jax.kinds.rnn import Recurrent
from bison_jax.method.sequence import Query
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params
from bison_jax.runtime import devices
from bison_jax.runtime.shapes import Float
from bison_jax.text import template

_FEWEST_READ = 8  # slots. More are rounded up to a power of two, to keep the programs few.


def logits(
    spec: ModelSpec, params: Params, source: str, slots: Iterable[int | None]
) -> Float[np.ndarray, "slots V"]:
    if not isinstance(spec.network, Bison):
        raise UserError(f"The kind {spec.settings.kind} has no placeholders. Use `score` for it.")
    ids = template.slot_ids(slots, spec.tokenizer.special.mask, spec.network.config.vocab_size)
    if len(ids) > (most := spec.settings.max_target_length):
        raise UserError(f"There are {len(ids)} slots, and this model has {most}. Give fewer.")
    read = np.arange(min(max(1 << (len(ids) - 1).bit_length(), _FEWEST_READ), most))
    return _run(_logits, spec, params, source, _query(spec, ids, read))[: len(ids)]


def sources_of(
    spec: ModelSpec, params: Params, generation: Generation
) -> list[tuple[bool, Float[np.ndarray, "S"]]]:
    """For each token, whether it was copied, and the source positions' shares in it.

    Those are the pointer's if it gave most of the token's probability, and else the last layer's
    attention. Each step is run again, from the output's tokens that stood before it.
    """
    steps = _each_step(spec, params, generation)
    return [(True, copied) if copied.sum() > 0.5 else (False, seen) for copied, seen in steps]


def source_weights(
    spec: ModelSpec, params: Params, generation: Generation
) -> Float[np.ndarray, "tokens S"]:
    """A recurrent model's attention, or each position's share in the token under a pointer."""
    ids, ((source, _),) = generation.token_ids, spec.encode_sources([generation.source])
    if isinstance(spec.network, Recurrent):
        slot_ids = pad([ids], 1, spec.settings.max_target_length).ids
        rows = _run(Recurrent.source_weights, spec, params, generation.source, slot_ids)[0]
    else:
        rows = [copied for copied, _ in _each_step(spec, params, generation)]
    return np.reshape([row[: len(source)] for row in rows[: len(ids)]], (len(ids), len(source)))


def _each_step(spec: ModelSpec, params: Params, generation: Generation) -> Iterator[Any]:
    ids, order = np.array(generation.token_ids), np.array(generation.order)
    for slot, token in enumerate(ids):
        before = np.where((order < order[slot]) | (order < 0), ids, spec.tokenizer.special.mask)
        query = _query(spec, before.tolist(), np.array([slot]))
        yield _run(_shares, spec, params, generation.source, query, np.int32(token))


def _query(spec: ModelSpec, ids: list[int], read: np.ndarray) -> Any:
    """As in generation, the slots right of a [SEP] are dropped."""
    special, slots = spec.tokenizer.special, np.arange(spec.settings.max_target_length)
    slot_ids = np.array([*ids, *[special.mask] * (len(slots) - len(ids))], np.int32)
    visible = slots <= np.append(slot_ids == special.sep, True).argmax()
    return jax.tree.map(lambda x: x[None], Query._make([slot_ids, visible, np.int32(read)]))


def _run(
    function: Callable[..., Any], spec: ModelSpec, params: Params, source: str, *rest: Any
) -> Any:
    ((ids, _),), limit = spec.encode_sources([source]), spec.settings.max_source_length
    width = next(width for width in program.wide_buckets(limit) if width >= len(ids))
    inputs = jax.tree.map(
        lambda x: np.stack([x] * devices.device_count()), (pad([ids], 1, width), *rest)
    )
    with devices.LOCK:
        return devices.first_copy(_compiled(function, spec.network)(params, *inputs))


@functools.lru_cache(maxsize=16)
def _compiled(function: Callable[..., Any], network: Network) -> Callable[..., Any]:
    return devices.map_devices(functools.partial(function, network))


def _logits(network: Bison, params: Params, source: Padded[Array], query: Query) -> Array:
    answer = network.answer(params, source, query, None)
    return answer.for_all_tokens(network.config.vocab_size).logits[0]


def _shares(
    network: Bison, params: Params, source: Padded[Array], query: Query, token: Array
) -> tuple[Array, Array]:
    config, width = network.config, source.ids.shape[1]
    tokens, _ = network.sequence(params, source, query.slot_ids, query.visible)
    read, last = width + query.read, config.layers - 1
    weights = masked_lm.attention_weights(config, params, tokens, read=read, layer=last)
    attended = weights[0, :, 0, :width].mean(axis=0)
    if (points := network.whole_pass(params, source, query)[1]) is None:
        return jnp.zeros(width), attended
    logit = _logits(network, params, source, query)[0, token]
    return jnp.where(source.ids[0] == token, jnp.exp(points[0, 0] - logit), 0), attended
