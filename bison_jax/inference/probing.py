"""A probe runs single passes over partly covered outputs, to see what a model predicts and why.

Each step of a generation follows from its output. So the step is run once more here, and the
decoding loop need not record anything.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded, pad
from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.inference.jobs import Output
from bison_jax.inference.planning import power_of_two_above
from bison_jax.method.network import Network
from bison_jax.method.passes import Query, by_token
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, runner
from bison_jax.text import template
from bison_jax.text.codes import code_of, token_of

# Lengths are rounded up, to keep the programs few.
_MIN_SLOTS_READ = 8
_MIN_SLOTS = 32
_SOURCE_WIDTH_STEP = 32
_ACCELERATOR_ROWS = 8  # A CPU is as fast with one.


@dataclass(frozen=True, eq=False)
class Probe:
    codec: Codec
    network: Network
    params: Params

    def logits(self, source: str, slots: Iterable[int | None]) -> Float[np.ndarray, "slots V"]:
        """Returns the logits at each of these slots, which hold a token id or None."""
        codec = self.codec
        if not self.network.has_placeholders:
            kind = codec.settings.kind
            raise UserError(f"The kind {kind} has no placeholders. Use `score` for it.")
        ids = template.slot_ids(slots, codec.special.mask, codec.size)
        limit = codec.settings.max_target_length
        if len(ids) > limit:
            raise UserError(f"There are {len(ids)} slots, and this model has {limit}. Give fewer.")
        document = documents.read(codec, source, cut=None, is_whole=True)
        if document.error:
            raise UserError(document.error)
        if codec.has_forms:
            ids = self._in_best_forms(source, ids, np.array(ids) != codec.special.mask)
        return self._run(_logits, source, self._query_of_all_slots(ids))[0, : len(ids)]

    def with_template_forms(self, source: str, output: Output) -> Output:
        """Returns the output with the forms that the model would give its template's tokens."""
        is_from_template = np.array(output.order) < 0
        codes = self._in_best_forms(source, output.token_ids, is_from_template)
        return output._replace(token_ids=codes)

    def attention(
        self, generation: Generation, layer: int
    ) -> Float[np.ndarray, "steps heads entries"]:
        """Returns the attention of each token's slot, as it was when the token was uncovered.

        The last step is the closing token's, if there was room for it. The entries are those of
        the source, with some padding, and then the slots.
        """
        return self._run(_attention, generation.source, self._queries_by_step(generation), layer)

    def source_weights(self, generation: Generation) -> Float[np.ndarray, "tokens S"]:
        """Returns a recurrent model's attention, or a pointer's shares in each token."""
        queries = self._queries_by_step(generation)
        tokens = np.array([*generation.token_ids, self.codec.special.sep], np.int32)
        examples = (queries, tokens[: len(queries.read)])
        weights = self._run(_source_weights, generation.source, examples)
        (source,) = self.codec.encode_sources([generation.source])
        return weights[: len(generation.token_ids), : len(source.ids)]

    def origins(self, generation: Generation) -> list[tuple[bool, Float[np.ndarray, "S"]]]:
        """Returns for each token whether it was copied, and the source positions' shares in it.

        The shares are the pointer's if it gave most of the token's probability, and else the last
        layer's attention.
        """
        last_layer = self.network.config.layers - 1
        attention = self.attention(generation, last_layer).mean(axis=1)
        origins = []
        for copied, attended in zip(self.source_weights(generation), attention, strict=False):
            if copied.sum() > 0.5:
                origins.append((True, copied))
            else:
                origins.append((False, attended[: len(copied)]))
        return origins

    def slot_count(self, needed: int) -> int:
        """Returns how many slots a query has that asks about the first `needed` of them."""
        limit = self.codec.settings.max_target_length
        if not (self.network.uncovers_token_by_token and self.codec.statistics.target_length):
            return limit
        # This model writes token by token, so the later slots make no difference.
        return min(max(power_of_two_above(needed), _MIN_SLOTS), limit)

    def _in_best_forms(self, source: str, codes: list[int], may_change: np.ndarray) -> list[int]:
        """Gives tokens their best forms. A form depends on those before it, so passes repeat."""
        for _ in range(len(codes)):
            forms = self._run(_best_forms, source, self._query_of_all_slots(codes))[0, : len(codes)]
            best_codes = code_of(token_of(np.array(codes)), forms)
            new_codes = np.where(may_change, best_codes, codes).tolist()
            if new_codes == codes:
                break
            codes = new_codes
        return codes

    def _query_of_all_slots(self, codes: list[int]) -> Query:
        count = max(power_of_two_above(len(codes)), _MIN_SLOTS_READ)
        count = min(count, self.slot_count(len(codes)))
        return self._queries([codes], read=np.arange(count)[None])

    def _queries_by_step(self, generation: Generation) -> Query:
        """Returns a query for each token and the closing one, with the tokens known before it."""
        codes = np.array(generation.codes or generation.token_ids, int)
        order = np.array(generation.order, int)
        steps = [*order, np.inf][: self.codec.settings.max_target_length]
        outputs = []
        for step in steps:
            is_known = (order < step) | (order < 0)  # A template's tokens have the order -1.
            outputs.append(np.where(is_known, codes, self.codec.special.mask))
        return self._queries(outputs, read=np.arange(len(steps))[:, None])

    def _queries(self, outputs: Sequence[Any], read: np.ndarray) -> Query:
        """Fills the outputs up with placeholders, and drops the slots right of a [SEP]."""
        special = self.codec.special
        count = self.slot_count(read.size)
        ids, lengths = pad(outputs, len(outputs), count)
        slot_ids = np.where(np.arange(count) < lengths[:, None], ids, special.mask)
        is_end = slot_ids == special.sep
        ends_before = is_end.cumsum(axis=1) - is_end
        return Query._make([slot_ids.astype(np.int32), ends_before == 0, read.astype(np.int32)])

    def _run(
        self, function: Callable[..., Array], source: str, examples: Any, *static: Hashable
    ) -> np.ndarray:
        """Runs one of the programs below on some examples, which all have this source."""
        (encoded,) = self.codec.encode_sources([source])
        width = math.ceil(len(encoded.ids) / _SOURCE_WIDTH_STEP) * _SOURCE_WIDTH_STEP
        width = min(width, self.codec.settings.max_source_length)
        count = len(jax.tree.leaves(examples)[0])
        sources = pad([encoded.ids] * count, count, width)
        call = runner.Call(function, (self.network, *static), (self.params,), (sources, examples))
        rows = 1 if devices.platform() == "cpu" or count == 1 else _ACCELERATOR_ROWS
        return runner.run_in_batches(call, rows)[:count]


def _logits(network: Network, params: Params, examples: tuple[Padded, Query]) -> Array:
    sources, query = examples
    prediction = network.run_pass(params, sources, query, None).prediction
    for_each_row = jax.vmap(by_token, (0, 0, None))
    return for_each_row(prediction.logits, prediction.tokens, network.config.vocab_size)


def _best_forms(network: Network, params: Params, examples: tuple[Padded, Query]) -> Array:
    sources, query = examples
    prediction = network.run_pass(params, sources, query, None).prediction
    assert prediction.forms
    tokens = token_of(query.slot_ids[:, : query.read.shape[1]])
    return prediction.forms(tokens).argmax(axis=-1)


def _attention(
    network: Network, layer: int, params: Params, examples: tuple[Padded, Query]
) -> Array:
    sources, query = examples
    return network.attention(params, sources, query, layer)


def _source_weights(
    network: Network, params: Params, examples: tuple[Padded, tuple[Query, Array]]
) -> Array:
    sources, (query, tokens) = examples
    return network.source_weights(params, sources, query, tokens)
