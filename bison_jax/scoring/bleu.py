"""Corpus BLEU for DailyDialog and for a user's pairs."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from bison_jax.errors import UserError, check_choice
from bison_jax.scoring import overlap
from bison_jax.scoring.tally import References, Scores, Tally, joined
from bison_jax.text.tokenizer import basic_tokens

ORDERS = (1, 2, 3, 4)
COUNTS = 10  # of an example: matches and totals of each order, its length and its reference's
_TOKENIZERS = ("13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab")  # need no download
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")
_UNSPACED_SHARE = 0.1  # of the letters


def token_scores(outputs: Sequence[str], references: References) -> Scores:
    return {"examples": len(outputs), **token_tally(outputs, references).scores()}


def token_tally(outputs: Sequence[str], references: References) -> Tally:
    """Cumulative BLEU and the separate n-gram precisions, unsmoothed, on BERT's basic tokens."""
    texts = iter(basic_tokens([text for group in references for text in group]))
    tokenized = [[next(texts) for _ in group] for group in references]
    return Tally(ngram_counts(basic_tokens(outputs), tokenized), _with_precisions)


def pairs_tally(outputs: Sequence[str], references: References) -> Tally:
    outputs, references = cleaned(outputs, references)
    apart = [list(map(overlap.letters_apart, texts)) for texts in (outputs, *references)]
    return joined(token_tally(apart[0], apart[1:]), overlap.tally(outputs, references))


def cleaned(outputs: Sequence[str], references: References) -> tuple[list[str], list[list[str]]]:
    """Composed, as Unicode defines it, and without empty references that only pad the others."""
    composed = functools.partial(unicodedata.normalize, "NFC")
    golds = [list(map(composed, filter(str.strip, texts))) or [""] for texts in references]
    return list(map(composed, outputs)), golds


def pairs_scores(
    outputs: Sequence[str], references: References, tokenize: str | None = None
) -> Scores:
    """chrF and sacreBLEU on the text as it stands, and then those of `pairs_tally`."""
    scores: Scores = {"examples": len(outputs)}
    outputs, references = cleaned(outputs, references)
    sacrebleu = BLEU(force=True, tokenize=tokenize or tokenizer_for(references))
    # sacrebleu's layout: every first reference, every second, ..., None where there is none.
    streams = list(itertools.zip_longest(*references))
    for name, metric in (("chrf", CHRF()), ("sacrebleu", sacrebleu)):
        scores[name] = round(metric.corpus_score(outputs, streams).score, 2)
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores | pairs_tally(outputs, references).scores()


def tokenizer_for(references: References) -> str:
    """Which of sacreBLEU's suits the script. Its default finds words by their spaces."""
    text = "".join(golds[0][:1000] for golds in references)
    han, unspaced = (len(script.findall(text)) for script in (_HAN, overlap.UNSPACED))
    if han + unspaced <= _UNSPACED_SHARE * sum(map(str.isalpha, text)):
        return "13a"
    return "char" if unspaced > _UNSPACED_SHARE * han else "zh"


def check_tokenizer(name: str) -> None:
    check_choice("--tokenize", name, _TOKENIZERS)
    try:
        BLEU(tokenize=name)
    except RuntimeError as error:
        raise UserError(f"--tokenize {name} needs: pip install 'sacrebleu[{name[:2]}]'") from error


def ngram_counts(outputs: Sequence[str], references: References) -> np.ndarray:
    """[examples, COUNTS], of texts whose tokens are separated by spaces."""
    bleu = BLEU(tokenize="none", force=True, effective_order=True)
    results = map(bleu.sentence_score, outputs, references)
    rows = [[*r.counts, *r.totals, r.sys_len, r.ref_len] for r in results]
    return np.array(rows, np.int64).reshape(-1, COUNTS)


def cumulative(sums: np.ndarray) -> dict[str, float]:
    """BLEU-1 to BLEU-4, with the brevity penalty."""
    *ngrams, length, gold_length = sums.astype(int).tolist()
    bleu = functools.partial(BLEU.compute_bleu, ngrams[:4], ngrams[4:], length, gold_length)
    return {f"bleu_{n}": bleu(max_ngram_order=n).score for n in ORDERS}


def _with_precisions(sums: np.ndarray) -> dict[str, float]:
    precisions = 100 * sums[:4] / np.maximum(sums[4:8], 1)
    return cumulative(sums) | {f"precision_{n}": precisions[n - 1] for n in ORDERS}
