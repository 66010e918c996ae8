"""Single passes over partly covered outputs: what the model predicts, and what it draws on.

Each step of a generation follows from its output. So it is run once more here, and the loop stays
as it is.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from bison_jax.data.batches import Padded, pad
from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.batching import Output
from bison_jax.inference.generation import Generation
from bison_jax.method.network import Network
from bison_jax.method.passes import Query, by_token
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, runner
from bison_jax.text import template
from bison_jax.text.codes import code_of, token_of

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

_FEWEST_READ = 8  # slots. More are rounded up to a power of two, to keep the programs few.
_WIDTH_STEP = 32  # of the sources, likewise
_ACCELERATOR_ROWS = 8  # A CPU is as fast with one.


def logits(
    model: "Model", source: str, slots: Iterable[int | None]
) -> Float[np.ndarray, "slots V"]:
    if not model.network.has_placeholders:
        raise UserError(f"The kind {model.settings.kind} has no placeholders. Use `score` for it.")
    ids = template.slot_ids(slots, model.codec.special.mask, model.codec.size)
    if len(ids) > (most := model.settings.max_target_length):
        raise UserError(f"There are {len(ids)} slots, and this model has {most}. Give fewer.")
    if (document := documents.read(model.codec, source, cut=None, is_whole=True)).error:
        raise UserError(document.error)
    if model.codec.has_forms:
        ids = _in_best_forms(model, source, ids, np.array(ids) != model.codec.special.mask)
    return _run(_logits, model, source, _all_at_once(model, ids))[0, : len(ids)]


def with_forms(model: "Model", source: str, output: Output) -> Output:
    """With the forms that the model would give a template's tokens."""
    is_given = np.array(output.order) < 0
    return output._replace(token_ids=_in_best_forms(model, source, output.token_ids, is_given))


def _in_best_forms(model: "Model", source: str, codes: list[int], is_open: np.ndarray) -> list[int]:
    """A form depends on those before it, so the passes go on until none changes."""
    for _ in codes:
        forms = _run(_best_forms, model, source, _all_at_once(model, codes))[0, : len(codes)]
        before, codes = (
            codes,
            np.where(is_open, code_of(token_of(np.array(codes)), forms), codes).tolist(),
        )
        if codes == before:
            break
    return codes


def _all_at_once(model: "Model", codes: list[int]) -> Query:
    count = max(1 << (len(codes) - 1).bit_length(), _FEWEST_READ)
    return _queries(model, [codes], np.arange(min(count, slot_count(model, len(codes))))[None])


def slot_count(model: "Model", needed: int) -> int:
    """Of a query about so many slots. Token by token, the later ones make no difference."""
    limit = model.settings.max_target_length
    if not (model.network.verifies_drafts and model.codec.statistics.target_length):
        return limit
    return min(max(1 << (needed - 1).bit_length(), _WIDTH_STEP), limit)


def attention(
    model: "Model", generation: Generation, layer: int
) -> Float[np.ndarray, "steps heads entries"]:
    """Of each token's slot as it was uncovered, and then of the closing one, if there was room.

    The entries are the source's, with some padding, and then the slots.
    """
    return _run(_attention, model, generation.source, _steps(model, generation), layer)


def source_weights(model: "Model", generation: Generation) -> Float[np.ndarray, "tokens S"]:
    """A recurrent model's attention, or each position's share in the token under a pointer."""
    tokens = np.array([*generation.token_ids, model.codec.special.sep], np.int32)
    steps = _steps(model, generation)
    weights = _run(_source_weights, model, generation.source, (steps, tokens[: len(steps.read)]))
    (source,) = model.codec.encode_sources([generation.source])
    return weights[: len(generation.token_ids), : len(source.ids)]


def sources_of(model: "Model", generation: Generation) -> list[tuple[bool, Float[np.ndarray, "S"]]]:
    """For each token, whether it was copied, and the source positions' shares in it.

    Those are the pointer's if it gave most of the token's probability, and else the last layer's
    attention.
    """
    attended = attention(model, generation, model.network.config.layers - 1).mean(axis=1)
    return [
        (True, copied) if copied.sum() > 0.5 else (False, seen[: len(copied)])
        for copied, seen in zip(source_weights(model, generation), attended, strict=False)
    ]


def _steps(model: "Model", generation: Generation) -> Query:
    """For each token and the closing one, the query with the tokens that stood before it."""
    ids, order = (
        np.array(generation.codes or generation.token_ids, int),
        np.array(generation.order, int),
    )
    steps = [*order, np.inf][: model.settings.max_target_length]
    before = [np.where((order < x) | (order < 0), ids, model.codec.special.mask) for x in steps]
    return _queries(model, before, np.arange(len(steps))[:, None])


def _queries(model: "Model", outputs: Sequence[Any], read: np.ndarray) -> Query:
    """As in generation, placeholders fill the rest, and the slots right of a [SEP] are dropped."""
    special, count = model.codec.special, slot_count(model, read.size)
    ids, lengths = pad(outputs, len(outputs), count)
    slot_ids = np.where(np.arange(count) < lengths[:, None], ids, special.mask)
    is_end = slot_ids == special.sep
    visible = is_end.cumsum(axis=1) == np.where(is_end, 1, 0)
    return Query._make([slot_ids.astype(np.int32), visible, read.astype(np.int32)])


def _run(
    function: Callable[..., Array], model: "Model", source: str, examples: Any, *static: Hashable
) -> np.ndarray:
    """The examples are all for one source."""
    ((ids, _),) = model.codec.encode_sources([source])
    width = min(len(ids) + -len(ids) % _WIDTH_STEP, model.settings.max_source_length)
    count = len(jax.tree.leaves(examples)[0])
    examples = (pad([ids] * count, count, width), examples)
    call = runner.Call(function, (model.network, *static), (model.params,), examples)
    rows = 1 if devices.platform() == "cpu" or count == 1 else _ACCELERATOR_ROWS
    return runner.run_in_batches(call, rows)[:count]


def _logits(network: Network, params: Params, examples: tuple[Padded, Query]) -> Array:
    found, size = network.run_pass(params, *examples, None).prediction, network.config.vocab_size
    return jax.vmap(by_token, (0, 0, None))(found.logits, found.tokens, size)


def _best_forms(network: Network, params: Params, examples: tuple[Padded, Query]) -> Array:
    query, forms = examples[1], network.run_pass(params, *examples, None).prediction.forms
    assert forms
    return forms(token_of(query.slot_ids[:, : query.read.shape[1]])).argmax(axis=-1)


def _attention(
    network: Network, layer: int, params: Params, examples: tuple[Padded, Query]
) -> Array:
    return network.attention(params, *examples, layer)


def _source_weights(
    network: Network, params: Params, examples: tuple[Padded, tuple[Query, Array]]
) -> Array:
    sources, (query, tokens) = examples
    return network.source_weights(params, sources, query, tokens)
