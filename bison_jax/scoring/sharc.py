"""ShARC's official scores: accuracy over four classes, and BLEU on the follow-up questions."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU

from bison_jax.scoring.bleu import ORDERS, References, Scores, cumulative

_CLASSES = ("yes", "no", "irrelevant", "more")


def scores(outputs: Sequence[str], references: References) -> Scores:
    pairs = [
        (_tokenize(output), _tokenize(gold))
        for output, (gold,) in zip(outputs, references, strict=True)
    ]
    hits: dict[str, list[bool]] = {}
    for output, gold in pairs:
        hits.setdefault(_class_of(gold), []).append(_class_of(output) == _class_of(gold))
    questions = [pair for pair in pairs if not set(pair) & set(_CLASSES)]
    return {
        "examples": len(pairs),
        "micro_accuracy": round(100 * sum(map(sum, hits.values())) / len(pairs), 2),
        "macro_accuracy": round(100 * statistics.fmean(map(statistics.fmean, hits.values())), 2),
        **_bleu(questions),
        "bleu_pairs": len(questions),
    }


def _bleu(pairs: list[tuple[str, str]]) -> Scores:
    if not pairs:
        return {f"bleu_{n}": 0.0 for n in ORDERS}
    outputs, golds = zip(*pairs, strict=True)
    result = BLEU(tokenize="none", force=True).corpus_score(outputs, [golds])
    # The official smoothing adds 1 at every order; sacrebleu's leaves the unigrams out.
    matches, totals = ([count + 1 for count in counts] for counts in (result.counts, result.totals))
    return cumulative(matches, totals, result.sys_len, result.ref_len)


def _class_of(text: str) -> str:
    return text if text in _CLASSES else "more"


def _tokenize(text: str) -> str:
    return " ".join(token.text.lower() for token in _spacy_tokenizer()(text.strip()))


@functools.cache
def _spacy_tokenizer() -> Any:
    import spacy  # takes seconds, and only this task needs it

    return spacy.blank("en").tokenizer
