"""A fallback is a larger model, which answers the sources that ours is not sure of."""

import asyncio
import logging

from bison_jax.data.label_files import TARGET
from bison_jax.errors import RunError, UserError
from bison_jax.inference.generation import Generation
from bison_jax.labelling.answers_file import AnswersFile
from bison_jax.labelling.teacher import Teacher
from bison_jax.records.values import python_value
from bison_jax.serving import limits

_log = logging.getLogger(__name__)

_SHARE_DIGITS = 4


class Fallback:
    def __init__(
        self, teacher: Teacher, below: float, seconds: float, kept: AnswersFile | None
    ) -> None:
        self._teacher = teacher
        self._below = below
        self._seconds = seconds
        self._kept = kept
        self._places = asyncio.Semaphore(limits.MAX_FALLBACK_REQUESTS)
        self._counts = dict.fromkeys(("answered_locally", "passed_on", "fallback_failed"), 0)
        self._last_fault: str | None = None

    def shares(self) -> dict[str, float | None]:
        """Returns what became of the sources so far, as shares that add up to 1."""
        total = sum(self._counts.values())
        return {
            name: round(count / total, _SHARE_DIGITS) if total else None
            for name, count in self._counts.items()
        }

    async def answer(self, own: Generation, may_pass_on: bool) -> Generation:
        """Returns the model's own generation if that is sure, or if the fallback has none."""
        is_doubtful = own.p_correct is not None and own.p_correct < self._below
        if not (may_pass_on and (is_doubtful or own.unfamiliar or own.error)):
            self._counts["answered_locally"] += 1
            return own
        target = await self._target(own.source)
        if target is None:
            self._counts["fallback_failed"] += 1
            return own
        self._counts["passed_on"] += 1
        return Generation(
            source=own.source,
            text=target,
            token_ids=[],
            order=[],
            truncated=False,
            score=None,
            value=python_value(target),
            unfamiliar=own.unfamiliar,
            answered_by="fallback",
        )

    async def _target(self, source: str) -> str | None:
        kept = self._kept
        if kept and source in kept.rows:
            return kept.rows[source].get(TARGET)
        try:
            async with asyncio.timeout(self._seconds), self._places:
                target, fault = await self._teacher.ask(source)
        except TimeoutError:
            target = None
            fault = f"it took more than {self._seconds:g} seconds"
        except (RunError, UserError) as error:
            target = None
            fault = str(error)
        if fault and fault != self._last_fault:  # One outage makes one line.
            _log.warning("The fallback failed, so the model's own answer is given: %s", fault)
        self._last_fault = fault

        if kept and target is not None and source not in kept.rows:
            try:
                kept.add(source, target, self._teacher.address.model)
            except OSError as error:
                _log.error("Cannot keep an answer in %s: %s.", kept.path, error.strerror)
        return target
