"""Corpus BLEU for DailyDialog and for a user's pairs."""

import itertools
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from bison_jax.text.tokenizer import basic_tokens

ORDERS = (1, 2, 3, 4)

Scores = dict[str, Any]
References = Sequence[Sequence[str]]  # of each example


def token_scores(outputs: Sequence[str], references: References) -> Scores:
    """Cumulative BLEU and the separate n-gram precisions, unsmoothed, on BERT's basic tokens."""
    texts = iter(basic_tokens([text for group in references for text in group]))
    tokenized = [[next(texts) for _ in group] for group in references]
    bleu = BLEU(tokenize="none", smooth_method="none", force=True)
    result = bleu.corpus_score(basic_tokens(outputs), _streams(tokenized))
    precisions = {f"precision_{n}": round(result.precisions[n - 1], 2) for n in ORDERS}
    bleus = cumulative(result.counts, result.totals, result.sys_len, result.ref_len)
    return {"examples": len(outputs), **bleus, **precisions}


def pairs_scores(outputs: Sequence[str], references: References) -> Scores:
    """`token_scores`, and sacreBLEU and chrF at their defaults on the text as it stands."""
    scores = token_scores(outputs, references)
    for name, metric in (("sacrebleu", BLEU(force=True)), ("chrf", CHRF())):
        scores[name] = round(metric.corpus_score(outputs, _streams(references)).score, 2)
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores


def cumulative(matches: list[int], totals: list[int], length: int, gold_length: int) -> Scores:
    """BLEU-1 to BLEU-4, with the brevity penalty, from the n-gram counts of each order."""
    return {
        f"bleu_{n}": round(
            BLEU.compute_bleu(matches, totals, length, gold_length, max_ngram_order=n).score, 2
        )
        for n in ORDERS
    }


def _streams(references: References) -> list[Any]:
    """sacrebleu's layout: every first reference, every second, ..., None where there is none."""
    return list(itertools.zip_longest(*references))
