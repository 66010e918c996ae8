"""Has a teacher label many texts. With pairs at hand, it first says how far it agrees with them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bison_jax.data.examples import Group, group_by_source, references
from bison_jax.data.label_files import LABELLED_BY, TARGET
from bison_jax.errors import RunError, UserError
from bison_jax.labelling import choosing
from bison_jax.labelling.answers_file import AnswersFile
from bison_jax.labelling.teacher import Teacher, TextRefused
from bison_jax.runtime import log
from bison_jax.scoring import bleu
from bison_jax.scoring.tally import interval_of_a_share

_log = logging.getLogger(__name__)

_TRIAL_PAIRS = 20
_REQUESTS_AT_ONCE = 8
_MAX_FAILURES_IN_A_ROW = 20  # Then the fault is hardly that of the texts.


@dataclass
class _Counts:
    labelled: int = 0
    unfit: int = 0
    refused: int = 0
    failures_in_a_row: int = 0
    last_fault: str = ""


def unused_answers(answers: AnswersFile) -> AnswersFile:
    """Opens the file beside it, of the answers that were paid for and are no labels.

    Those are the answers to labelled pairs, and those that did not fit, which have no target.
    """
    return AnswersFile(Path(f"{answers.path}.unused"))


def answered_by(name: str, answers: AnswersFile) -> set[str]:
    return {source for source, row in answers.rows.items() if row[LABELLED_BY] == name}


async def label(
    teacher: Teacher, texts: Sequence[str], answers: AnswersFile, unused: AnswersFile
) -> None:
    name = teacher.address.model
    trial = _trial_pairs(teacher)
    asked_before = answered_by(name, unused)
    trial_texts = [group[0].source for group in trial if group[0].source not in asked_before]
    _log.info(f"Sending {len(trial_texts) + len(texts):,} texts to {teacher.destination}.")
    if trial_texts:
        _log.info("The first %d are labelled already, and test the teacher.", len(trial_texts))

    def keep_trial(source: str, target: str | None) -> None:
        unused.add(source, target, name)

    def keep(source: str, target: str | None) -> None:
        file = unused if target is None else answers
        file.add(source, target, name)

    counts = _Counts()
    try:
        await _ask_all(teacher, trial_texts, keep_trial, _Counts())
        if trial:
            _log.info("%s", _agreement(trial, unused))
        await _ask_all(teacher, texts, keep, counts)
    except BaseException:
        if counts.labelled:
            _log.info("%s The same command goes on from there.", _summary(counts, answers))
        raise
    finally:
        await teacher.close()
    if not counts.labelled:
        raise UserError(f"The teacher has labelled no text. The last fault: {counts.last_fault}")
    _log.info("%s", _summary(counts, answers))


def _trial_pairs(teacher: Teacher) -> list[Group]:
    by_people = [pair for pair in teacher.prompt.pairs if not pair.labelled_by]
    groups = {group[0].source: group for group in group_by_source(by_people)}
    return [groups[source] for source in choosing.sample(list(groups), _TRIAL_PAIRS)]


def _agreement(trial: list[Group], unused: AnswersFile) -> str:
    outputs = [unused.rows.get(group[0].source, {}).get(TARGET) or "" for group in trial]
    scores = bleu.pairs_scores(outputs, [references(group) for group in trial])
    count = round(scores["exact_match"] * len(trial) / 100)
    low, high = interval_of_a_share(scores["exact_match"], len(trial))
    other = "field_f1" if "field_f1" in scores else "chrf"
    return (
        f"The teacher agrees exactly with {count} of {len(trial)} labelled pairs, so likely with "
        f"{low:.0f} to {high:.0f}% of all. Its {other} is {scores[other]:.0f}."
    )


async def _ask_all(
    teacher: Teacher, texts: Sequence[str], keep: Callable[[str, str | None], None], counts: _Counts
) -> None:
    """After an error no request is begun, but those under way are still kept."""
    waiting = list(reversed(texts))

    async def ask_next() -> None:
        source = waiting.pop()
        await _ask_one(teacher, source, keep, counts)
        bar.update()
        if counts.failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise UserError(
                f"Stopped, since {_MAX_FAILURES_IN_A_ROW} texts in a row got no answer that fits. "
                f"Try another teacher, or say more in --about. The last fault: {counts.last_fault}"
            )

    async def work() -> None:
        try:
            while waiting:
                await ask_next()
        except (RunError, UserError, OSError):
            waiting.clear()
            raise

    with log.progress(desc="label", total=len(texts), unit=" texts", leave=False) as bar:
        if waiting:
            await ask_next()  # A wrong key or address shows after one text.
        workers = [work() for _ in range(_REQUESTS_AT_ONCE)]
        for error in await asyncio.gather(*workers, return_exceptions=True):
            if error:
                raise error


async def _ask_one(
    teacher: Teacher, source: str, keep: Callable[[str, str | None], None], counts: _Counts
) -> None:
    try:
        answer = await teacher.ask(source)
    except TextRefused as refusal:  # That costs nothing, so the next run may try it again.
        counts.refused += 1
        counts.failures_in_a_row += 1
        counts.last_fault = str(refusal)
        return
    keep(source, answer.target)
    if answer.fault:
        counts.unfit += 1
        counts.failures_in_a_row += 1
        counts.last_fault = f"{answer.fault}."
    else:
        counts.labelled += 1
        counts.failures_in_a_row = 0


def _summary(counts: _Counts, answers: AnswersFile) -> str:
    sentences = [f"{counts.labelled:,} texts are newly labelled in {answers.path}."]
    if counts.unfit:
        sentences.append(f"{counts.unfit:,} are left out, since their answers twice did not fit.")
    if counts.refused:
        sentences.append(f"{counts.refused:,} are left out, since the server refused them.")
    if counts.last_fault:
        sentences.append(f"The last fault: {counts.last_fault}")
    return " ".join(sentences)
