"""How probable a model finds given targets: the steps of generation, with their tokens forced."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.data.batches import Padded, pad
from bison_jax.decoding import rules
from bison_jax.decoding.options import Options
from bison_jax.errors import UserError
from bison_jax.inference import deciding, planning, program
from bison_jax.inference.request import make_options
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.base import Network
from bison_jax.method.layouts.cached import Memory
from bison_jax.method.sequence import Query
from bison_jax.models.layers import Params
from bison_jax.runtime import devices
from bison_jax.runtime.shapes import Float


@dataclass(frozen=True)
class Likelihood:
    source: str
    target: str
    score: float  # the sum of the log-probabilities, with the closing token's
    tokens: list[str]  # without the closing one, as in a `Generation`
    log_probs: list[float]  # -inf for a token that the model cannot write
    truncated: bool  # the source was cut


def of_pairs(
    spec: ModelSpec,
    params: Params,
    sources: Sequence[str],
    targets: Sequence[str],
    rows: int | None = None,  # at work on each device; None goes by the number of pairs
) -> list[Likelihood]:
    tokenizer, slot_count = spec.tokenizer, spec.settings.max_target_length
    encoded, target_ids = spec.encode_sources(sources), spec.encode_targets(sources, targets)
    for number, ids in enumerate(target_ids, 1):
        if len(ids) > slot_count:
            raise UserError(
                f"Target {number} has {len(ids)} tokens, and this model writes at most "
                f"{slot_count}. Shorten it."
            )
    closed = [tokenizer.as_target(ids, slot_count, close_cut=False).ids for ids in target_ids]
    source_ids = [each.ids for each in encoded]
    found = _log_probs(spec, params, source_ids, closed, rows)
    if (choices := spec.choices(targets)) is not None:
        table = deciding.log_probs(spec, params, source_ids)
        for i, decision in enumerate(deciding.as_decisions(spec, table, choices.tolist())):
            if decision.answer is not None:
                target_ids[i], found[i] = decision.token_ids, [0.0] * (len(decision.token_ids) + 1)
            found[i] = decision.added_to(found[i])
    return [
        Likelihood(
            source=sources[i],
            target=targets[i],
            score=sum(found[i]),
            tokens=tokenizer.labels(ids),
            log_probs=found[i][: len(ids)],
            truncated=encoded[i].was_cut,
        )
        for i, ids in enumerate(target_ids)
    ]


def warm_up(spec: ModelSpec, params: Params, rows: int) -> None:
    end = spec.tokenizer.special.sep
    for width in program.wide_buckets(spec.settings.max_source_length):
        _log_probs(spec, params, [[end] * width], [[end]], rows)


def _log_probs(
    spec: ModelSpec,
    params: Params,
    sources: list[list[int]],
    targets: list[list[int]],
    rows: int | None,
) -> dict[int, list[float]]:
    options, count = make_options(spec, "left_to_right", drafts=0), devices.device_count()
    limit, found = spec.settings.max_source_length, dict[int, list[float]]()
    _, usual_rows = planning.Plan(spec.network, options, limit).parts_and_rows(len(sources))
    size = count * (rows or usual_rows)
    widths = np.array(program.wide_buckets(limit))
    own_widths = widths[np.searchsorted(widths, list(map(len, sources)))]
    # A batch waits for its longest target, so those of like length go together.
    order = np.lexsort(np.array([list(map(len, targets)), own_widths])).tolist()
    for first in range(0, len(order), size):
        members = order[first : first + size]
        batch = (
            pad([sources[i] for i in members], size, own_widths[members].max()),
            pad([targets[i] for i in members], size, len(options.slot_ids)),
        )
        inputs = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        stacked = jax.tree.map(lambda x: np.stack([x] * count), options)
        with devices.LOCK:
            table = np.asarray(_compiled(spec.network)(params, *inputs, stacked)).reshape(size, -1)
        table = np.where(table < rules.BANNED_LOGIT / 2, -math.inf, table)
        found |= {i: x[: len(targets[i])].tolist() for i, x in zip(members, table, strict=False)}
    return found


@functools.lru_cache(maxsize=16)
def _compiled(network: Network) -> Callable[..., Array]:
    return devices.map_devices(functools.partial(_forced, network))


def _forced(
    network: Network, params: Params, sources: Padded, targets: Padded, options: Options
) -> Float[Array, "B T"]:
    (count, width), slots = sources.ids.shape, jnp.arange(len(options.slot_ids))
    memory = program.empty_memory(network, params, count, width, options)
    if memory:
        memory = program.with_new_sources(network, params, sources, jnp.ones(count, bool), memory)

    def step(carry: tuple[Array, Memory, Array]) -> tuple[Array, Memory, Array]:
        # All rows stand at one slot, so their caches keep pace.
        slot, memory, log_probs = carry
        slot_ids = jnp.where(slots < slot, targets.ids, options.special.mask)
        query = Query(slot_ids, jnp.ones_like(slot_ids, bool), read=jnp.full((count, 1), slot))
        answer = network.answer(params, sources, query, memory)
        logits = rules.writable(answer.logits[:, 0], answer.logit_tokens, options)
        found = jax.vmap(rules.log_prob)(logits, answer.logit_tokens, targets.ids[:, slot])
        return slot + answer.is_ready.all(), answer.memory, log_probs.at[:, slot].set(found)

    start = (jnp.int32(0), memory, jnp.zeros(targets.ids.shape))
    return jax.lax.while_loop(lambda carry: carry[0] < targets.lengths.max(), step, start)[2]
