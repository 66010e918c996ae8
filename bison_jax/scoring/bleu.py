"""Computes corpus BLEU for DailyDialog, and all the scores for a user's pairs."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from bison_jax.errors import UserError, check_choice
from bison_jax.scoring import overlap, records
from bison_jax.scoring.tally import References, Scores, Tally, combine
from bison_jax.text.tokenizer import basic_tokens

ORDERS = (1, 2, 3, 4)

# BLEU needs these counts of an example, which stand side by side in one row.
MATCHES = slice(0, 4)  # for each order, the output's n-grams that a reference has too
TOTALS = slice(4, 8)  # for each order, all of the output's n-grams
_OUTPUT_LENGTH = 8
_REFERENCE_LENGTH = 9
COUNTS_PER_EXAMPLE = 10

# These of sacreBLEU's tokenisers need no download.
_TOKENIZERS = ("13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab")
_HAN_IDEOGRAPH = re.compile("[\u3400-\u9fff\U00020000-\U0003ffff]")
_MAX_NEGLIGIBLE_SCRIPT_SHARE = 0.1
_SCRIPT_SAMPLE_CHARACTERS = 1000  # of each example


def token_scores(outputs: Sequence[str], references: References) -> Scores:
    """Returns the number of examples, and the scores of `token_tally`."""
    return {"examples": len(outputs), **token_tally(outputs, references).scores()}


def token_tally(outputs: Sequence[str], references: References) -> Tally:
    """Tallies cumulative BLEU and each n-gram precision, unsmoothed, on BERT's basic tokens."""
    # All references are tokenised in one call, and then dealt back to their examples.
    all_references = list(itertools.chain.from_iterable(references))
    tokenized = iter(basic_tokens(all_references))
    tokenized_references = [list(itertools.islice(tokenized, len(golds))) for golds in references]
    counts = ngram_counts(basic_tokens(outputs), tokenized_references)
    return Tally(counts, _bleu_and_precisions)


def pairs_tally(outputs: Sequence[str], references: References) -> Tally:
    """Tallies the scores of `token_tally`, exact match and ROUGE-L, in any script."""
    outputs, references = normalize_texts(outputs, references)
    spaced_outputs = [overlap.space_out_letters(output) for output in outputs]
    spaced_references = [
        [overlap.space_out_letters(gold) for gold in golds] for golds in references
    ]
    return combine(
        token_tally(spaced_outputs, spaced_references), overlap.tally(outputs, references)
    )


def pairs_scores(
    outputs: Sequence[str], references: References, tokenize: str | None = None
) -> Scores:
    """Returns chrF and sacreBLEU on the text as it stands, and then the scores of `pairs_tally`."""
    outputs, references = normalize_texts(outputs, references)
    sacrebleu = BLEU(force=True, tokenize=tokenize or tokenizer_for(references))
    # sacreBLEU wants every first reference, then every second, with None where there is none.
    reference_streams = list(itertools.zip_longest(*references))
    scores: Scores = {"examples": len(outputs)}
    for name, metric in (("chrf", CHRF()), ("sacrebleu", sacrebleu)):
        scores[name] = round(metric.corpus_score(outputs, reference_streams).score, 2)
        scores[f"{name}_signature"] = str(metric.get_signature())
    return scores | pairs_tally(outputs, references).scores() | records.scores(outputs, references)


def sacrebleu_tally(outputs: Sequence[str], references: References) -> Tally:
    """Tallies the `sacrebleu` of `pairs_scores`."""
    outputs, references = normalize_texts(outputs, references)
    counts = ngram_counts(outputs, references, tokenizer_for(references))

    def scores_of(sums: np.ndarray) -> dict[str, float]:
        return {"sacrebleu": _bleu_of_sums(sums, max(ORDERS), smoothing="exp")}

    return Tally(counts, scores_of)


def normalize_texts(
    outputs: Sequence[str], references: References
) -> tuple[list[str], list[list[str]]]:
    """Returns the texts in Unicode's composed form, without blank references that only pad others.

    An example whose references are all blank keeps one empty reference.
    """
    composed_references = []
    for golds in references:
        composed = [compose(gold) for gold in golds if gold.strip()]
        composed_references.append(composed or [""])
    return [compose(output) for output in outputs], composed_references


def compose(text: str) -> str:
    """Returns the text in Unicode's composed form, in which "e" and an accent are one "é"."""
    return unicodedata.normalize("NFC", text)


def tokenizer_for(references: References) -> str:
    """Returns the name of sacreBLEU's tokeniser that suits the references' script.

    Its default, 13a, finds words by their spaces, which some scripts do not have.
    """
    text = "".join(golds[0][:_SCRIPT_SAMPLE_CHARACTERS] for golds in references)
    letter_count = sum(character.isalpha() for character in text)
    han_count = len(_HAN_IDEOGRAPH.findall(text))
    unspaced_count = len(overlap.UNSPACED_LETTER.findall(text))
    if han_count + unspaced_count <= _MAX_NEGLIGIBLE_SCRIPT_SHARE * letter_count:
        return "13a"
    if unspaced_count <= _MAX_NEGLIGIBLE_SCRIPT_SHARE * han_count:
        return "zh"
    return "char"


def check_tokenizer(name: str) -> None:
    """Refuses a tokeniser that sacreBLEU lacks, would download, or needs another package for."""
    check_choice("--tokenize", name, _TOKENIZERS)
    try:
        BLEU(tokenize=name)
    except RuntimeError as error:
        language = name[:2]
        raise UserError(f"--tokenize {name} needs: pip install 'sacrebleu[{language}]'") from error


def ngram_counts(
    outputs: Sequence[str], references: References, tokenize: str = "none"
) -> np.ndarray:
    """Returns [examples, COUNTS_PER_EXAMPLE]. By default, tokens are separated by spaces."""
    bleu = BLEU(tokenize=tokenize, force=True, effective_order=True)
    rows = [
        [*result.counts, *result.totals, result.sys_len, result.ref_len]
        for result in map(bleu.sentence_score, outputs, references)
    ]
    return np.array(rows, np.int64).reshape(-1, COUNTS_PER_EXAMPLE)


def cumulative_bleu(sums: np.ndarray) -> dict[str, float]:
    """Returns BLEU-1 to BLEU-4, with the brevity penalty, from the sums of `ngram_counts`."""
    return {f"bleu_{order}": _bleu_of_sums(sums, order, smoothing="none") for order in ORDERS}


def _bleu_of_sums(sums: np.ndarray, order: int, smoothing: str) -> float:
    counts = sums.astype(int).tolist()
    result = BLEU.compute_bleu(
        counts[MATCHES],
        counts[TOTALS],
        counts[_OUTPUT_LENGTH],
        counts[_REFERENCE_LENGTH],
        smooth_method=smoothing,
        max_ngram_order=order,
    )
    return result.score


def _bleu_and_precisions(sums: np.ndarray) -> dict[str, float]:
    scores = cumulative_bleu(sums)
    precisions = 100 * sums[MATCHES] / np.maximum(sums[TOTALS], 1)
    for order, precision in zip(ORDERS, precisions, strict=True):
        scores[f"precision_{order}"] = precision
    return scores
