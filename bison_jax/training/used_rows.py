"""Training on the embedding rows that the examples use, and on no others.

With a cut vocabulary the other rows get no gradient. So the step sees a network with a small
vocabulary, whose tokens are numbered anew, and the optimiser and checkpoints hold only their rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from bison_jax.data.batches import Batch
from bison_jax.kinds.base import Network
from bison_jax.kinds.bison import Bison
from bison_jax.method.fields import Fields
from bison_jax.method.pointer import Pointer
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params
from bison_jax.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class UsedRows:
    ids: np.ndarray  # ascending; with the vocabulary and the special tokens

    def _numbers(self, token_ids: object) -> np.ndarray:
        return np.searchsorted(self.ids, np.asarray(token_ids)).astype(np.int32)

    def special(self, special: SpecialTokens) -> SpecialTokens:
        return SpecialTokens(*self._numbers(special).tolist())

    def network(self, network: Network) -> Network:
        assert isinstance(network, Bison)
        pointer = network.pointer and Pointer(int(self._numbers(network.pointer.placeholder)))
        vocabulary = tuple(self._numbers(network.vocabulary).tolist())
        fields = network.fields and Fields(
            tuple(self._numbers(network.fields.labels).tolist()),
            int(self._numbers(network.fields.separator)),
        )
        small = replace(network, pointer=pointer, vocabulary=vocabulary, fields=fields)
        return small.with_config(vocab_size=len(self.ids))

    def batch(self, batch: Batch[np.ndarray]) -> Batch[np.ndarray]:
        sources, targets = (each._replace(ids=self._numbers(each.ids)) for each in batch[:2])
        return batch._replace(sources=sources, targets=targets)

    def cut(self, params: Params) -> Params:
        return masked_lm.with_token_rows(params, lambda rows: rows[self.ids])

    def whole(self, cut: Params, first: Params) -> Params:
        """With the rows that training left alone, from the parameters that it began with."""

        def put(trained: np.ndarray, rows: np.ndarray) -> np.ndarray:
            rows = rows.copy()
            rows[self.ids] = trained
            return rows

        return masked_lm.with_token_rows(cut, put, first)
