"""Which tokens a cut head has, and which have embeddings that train.

A token that fewer than three rows hold may be part of a secret. So the head does not list it, and
its embedding stays the backbone's, like that of a token which no row holds.
"""

import collections
import itertools
import logging
from collections.abc import Iterable

import numpy as np

from bison_jax.codec import Codec
from bison_jax.text.spelling import FEWEST_ROWS
from bison_jax.training.running.corpus import Corpus

_log = logging.getLogger(__name__)
_SMALLEST_GROWTH, _LARGEST_GROWTH = 2**10, 2**15
# The share of the target tokens that a head may lack, if bytes can spell them and if not.
_MOST_SPELT, _MOST_LOST = 0.02, 0.002


def rare_tokens(codec: Codec, train: Corpus) -> np.ndarray:
    """[V] booleans."""
    rows = collections.Counter[int]()
    for row in range(len(train.sources.lengths)):
        rows.update({*train.sources.tokens(row), *train.targets.tokens(row)})
    common = [token for token, count in rows.items() if count >= FEWEST_ROWS]
    return ~np.isin(np.arange(codec.size), [*common, *codec.special, *codec.label_tokens])


def of_head(codec: Codec, corpora: dict[str, Corpus], rare: np.ndarray | None) -> set[int]:
    """The training targets' tokens that cannot be copied, and more if too many would be lacking.

    It grows by the tokeniser's first tokens, which are its most frequent and tell nothing.
    """
    uncopied = {x: _uncopied(codec, corpora[x]) for x in ("train", "dev") if x in corpora}
    head = {token for token in uncopied["train"] if rare is None or not rare[token]}
    head |= codec.always_in_head
    if rare is not None:
        totals = {split: max(corpora[split].targets.lengths.sum(), 1) for split in uncopied}

        def lacking(growth: int) -> float:
            return max(
                sum(n for token, n in counts.items() if token >= growth and token not in head)
                / totals[split]
                for split, counts in uncopied.items()
            )

        size = codec.tokenizer.size
        most = min(_LARGEST_GROWTH, size) if codec.has_forms else size
        allowed = lacking(most) + (_MOST_SPELT if codec.has_forms else _MOST_LOST)
        growths = itertools.chain(
            [0], (min(_SMALLEST_GROWTH << n, most) for n in itertools.count())
        )
        head.update(range(next(growth for growth in growths if lacking(growth) <= allowed)))
    return head if codec.task.writes_unknown else head - {codec.tokenizer.unknown}


def used_tokens(codec: Codec, train: Corpus) -> np.ndarray | None:
    """Where the head is cut, no others get a gradient."""
    if codec.vocabulary is None:
        return None
    always = np.array([*codec.vocabulary, *codec.special, *codec.label_tokens])
    used = np.unique(np.concatenate([always, train.sources.distinct(), train.targets.distinct()]))
    _log.info(f"Of {codec.size} tokens, the head has {len(codec.vocabulary)}.")
    return used


def _uncopied(codec: Codec, corpus: Corpus) -> collections.Counter[int]:
    def of_row(row: int) -> Iterable[int]:
        source, target = corpus.sources.tokens(row), corpus.targets.tokens(row)
        return codec.uncopied(codec.as_source(source).ids, codec.as_target(target).ids)

    rows = range(len(corpus.sources.lengths))
    return collections.Counter(itertools.chain.from_iterable(map(of_row, rows)))
