"""This module adds what scores leave unsaid: how sure they are, and how much of them is memory."""

from collections.abc import Sequence

from sacrebleu.metrics import CHRF

from bison_jax.data.examples import Group, references
from bison_jax.scoring import bleu, lookup, records, sari, sharc, tally
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.base import Task
from bison_jax.text.tokenizer import basic_tokens

_MAX_NOVEL_COSINE = 0.8  # A source is novel if no training source is nearer than this.
_PER_EXAMPLE_METRICS = ("micro_accuracy", "exact_match", "rouge_l")
_DECIMALS = 2


def context(
    task: Task,
    outputs: Sequence[str],
    groups: Sequence[Group],
    train: lookup.ReadTrainingRows | None,
    nearest: tuple[list[str], list[float]] | None = None,  # what a lookup gave, if it is done
) -> Scores:
    """Returns the figures and baselines that help to judge the outputs' scores.

    Besides the outputs' variety and the task's details, they are:

    - "intervals": how sure each score is;
    - "fields" and "mistakes": how each field fares, where the references are records;
    - "copy": the scores of returning each source, for a user's own pairs;
    - "shortcuts": the scores of answering by an example's cue alone, if it has one;
    - "novel": the scores on the sources that are unlike all training sources;
    - "lookup": the scores of returning the target of the nearest training source.

    The last three need the training rows.
    """
    sources = [group[0].source for group in groups]
    golds = [references(group) for group in groups]
    counts = task.tally(outputs, golds)
    scores = _variety(outputs) | task.details(counts)
    scores["intervals"] = tally.intervals(counts)
    if task.is_of_pairs:
        scores |= records.details(outputs, golds)
        scores["copy"] = task.score(sources, groups)
        scores["intervals"] |= tally.intervals(bleu.sacrebleu_tally(outputs, golds))
        if "sari" in scores["copy"]:
            scores["intervals"] |= tally.intervals(sari.tally(sources, outputs, golds))
    if train is None:
        return scores

    first_rows = [group[0] for group in groups]
    if first_rows[0].cue is not None:
        scores["shortcuts"] = sharc.shortcuts(train(), first_rows, outputs)

    nearest_targets, cosines = nearest or lookup.nearest(train, sources)
    novel_indices = [i for i, cosine in enumerate(cosines) if cosine <= _MAX_NOVEL_COSINE]

    def score_novel(texts: Sequence[str]) -> Scores:
        if not novel_indices:
            return {"examples": 0}
        return task.score([texts[i] for i in novel_indices], [groups[i] for i in novel_indices])

    lookup_scores = task.score(nearest_targets, groups) | {"novel": score_novel(nearest_targets)}
    scores["novel"] = score_novel(outputs)
    scores["lookup"] = lookup_scores
    return scores


def difference(
    task: Task, outputs: Sequence[str], others: Sequence[str], groups: Sequence[Group]
) -> Scores:
    """Returns the scores of `outputs` less those of `others`, with the differences' intervals."""
    golds = [references(group) for group in groups]
    return tally.difference(task.tally(outputs, golds), task.tally(others, golds))


def worst_first(task: Task, outputs: Sequence[str], groups: Sequence[Group]) -> list[Scores]:
    """Returns each example with its own scores: wrong decisions first, and then by chrF."""
    counts = task.tally(outputs, [references(group) for group in groups])
    chrf = CHRF()
    rows = []
    for index, (output, group) in enumerate(zip(outputs, groups, strict=True)):
        golds = references(group)
        row: Scores = {"example": index + 1}
        if group[0].id is not None:
            row["id"] = group[0].id
        row |= {"source": group[0].source, "references": golds, "output": output}

        (clean_output,), (clean_golds,) = bleu.normalize_texts([output], [golds])
        row["chrf"] = round(float(chrf.sentence_score(clean_output, clean_golds).score), _DECIMALS)
        example_scores = counts.scores_of(counts.counts[index])
        for name in _PER_EXAMPLE_METRICS:
            if name in example_scores:
                row[name] = round(float(example_scores[name]), _DECIMALS)
        rows.append(row)
    return sorted(rows, key=lambda row: (row.get("micro_accuracy", 0), row["chrf"]))


def _variety(outputs: Sequence[str]) -> Scores:
    """Returns the percentages of the outputs that are empty, and of their distinct n-grams."""
    split_outputs = [text.split() for text in basic_tokens(outputs)]
    empty_count = sum(not words for words in split_outputs)
    percentages = {
        "empty": 100 * empty_count / len(split_outputs),
        "distinct_1": _distinct_percentage(split_outputs, 1),
        "distinct_2": _distinct_percentage(split_outputs, 2),
    }
    return {name: round(value, _DECIMALS) for name, value in percentages.items()}


def _distinct_percentage(split_outputs: list[list[str]], n: int) -> float:
    ngrams: list[tuple[str, ...]] = []
    for words in split_outputs:
        ngrams.extend(tuple(words[i : i + n]) for i in range(len(words) - n + 1))
    return 100 * len(set(ngrams)) / max(len(ngrams), 1)
