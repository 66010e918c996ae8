"""What a task's scores leave unsaid: how sure they are, and how much of them is memory."""

from collections.abc import Sequence

from sacrebleu.metrics import CHRF

from bison_jax.data.examples import Group, references
from bison_jax.scoring import bleu, lookup, sharc, tally
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.base import Task
from bison_jax.text.tokenizer import basic_tokens

NOVEL_COSINE = 0.8  # A source is novel if no training source is nearer than this.
_OF_ONE_EXAMPLE = ("micro_accuracy", "exact_match", "rouge_l")


def context(
    task: Task, outputs: Sequence[str], groups: Sequence[Group], train: lookup.Train | None
) -> Scores:
    counted = task.tally(outputs, list(map(references, groups)))
    scores = {**variety(outputs), **task.details(counted), "intervals": tally.intervals(counted)}
    sources = [group[0].source for group in groups]
    if task.is_of_pairs:
        scores["copy"] = task.score(sources, groups)
    if train is None:
        return scores
    if groups[0][0].cue is not None:
        scores["shortcuts"] = sharc.shortcuts(train(), [group[0] for group in groups], outputs)
    replies, cosines = lookup.nearest(train, sources)
    novel = [i for i, cosine in enumerate(cosines) if cosine <= NOVEL_COSINE]

    def on_novel(texts: Sequence[str]) -> Scores:
        if not novel:
            return {"examples": 0}
        return task.score([texts[i] for i in novel], [groups[i] for i in novel])

    looked_up = task.score(replies, groups) | {"novel": on_novel(replies)}
    return scores | {"novel": on_novel(outputs), "lookup": looked_up}


def difference(
    task: Task, outputs: Sequence[str], others: Sequence[str], groups: Sequence[Group]
) -> Scores:
    golds = list(map(references, groups))
    return tally.difference(task.tally(outputs, golds), task.tally(others, golds))


def worst_first(task: Task, outputs: Sequence[str], groups: Sequence[Group]) -> list[Scores]:
    """Each example with its own scores: wrong decisions first, and then by chrF."""
    counted, chrf, rows = task.tally(outputs, list(map(references, groups))), CHRF(), []
    for number, (output, group) in enumerate(zip(outputs, groups, strict=True), 1):
        golds, own = references(group), counted.scores_of(counted.counts[number - 1])
        (text,), (wanted,) = bleu.cleaned([output], [golds])
        scores = {"chrf": chrf.sentence_score(text, wanted).score}
        scores |= {name: own[name] for name in _OF_ONE_EXAMPLE if name in own}
        row: Scores = {"example": number} | ({} if group[0].id is None else {"id": group[0].id})
        row |= {"source": group[0].source, "references": golds, "output": output}
        rows.append(row | {name: round(float(value), 2) for name, value in scores.items()})
    return sorted(rows, key=lambda row: (row.get("micro_accuracy", 0), row["chrf"]))


def variety(outputs: Sequence[str]) -> Scores:
    """In percent: the outputs that are empty, and the distinct ones of all their n-grams."""
    texts = [text.split() for text in basic_tokens(outputs)]
    scores = {"empty": 100 * sum(not words for words in texts) / len(texts)}
    for n in (1, 2):
        grams = [tuple(words[i : i + n]) for words in texts for i in range(len(words) - n + 1)]
        scores[f"distinct_{n}"] = 100 * len(set(grams)) / max(len(grams), 1)
    return {name: round(value, 2) for name, value in scores.items()}
