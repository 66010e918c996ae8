"""An output's chances of being right are given here and nowhere else.

An export copies this module into its bison.py.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bison_jax.inference.calibration import Calibration
from bison_jax.inference.familiarity import Familiarity


class Confidence(NamedTuple):
    """This is what held-out rows have shown of a model. What they were too few for is None."""

    outputs: Calibration | None = None
    fields: Calibration | None = None  # of a record's top-level fields
    familiarity: Familiarity | None = None

    def p_correct(self, scores: Sequence[float], is_usual: bool) -> float | None:
        """Returns the chance for an output whose pieces have these scores.

        A calibration holds only for the usual case: a familiar source, and a finished output.
        """
        if self.outputs is None or not scores:
            return None
        return self.outputs.p_correct(scores) if is_usual else 0.0

    def p_fields(
        self, field_scores: Mapping[str, float] | None, p_correct: float | None
    ) -> dict[str, float] | None:
        """Returns the chance for each field, which is at least that of the whole record."""
        if self.fields is None or field_scores is None or p_correct is None:
            return None
        if p_correct == 0:
            return dict.fromkeys(field_scores, 0.0)
        chances = {}
        for key, score in field_scores.items():
            chances[key] = max(self.fields.p_correct([score]), p_correct)
        return chances

    def as_json(self) -> dict[str, Any]:
        saved: dict[str, Any] = self.outputs._asdict() if self.outputs else {}
        if self.fields:
            saved["fields"] = self.fields._asdict()
        if self.familiarity:
            saved["familiarity"] = self.familiarity.as_json()
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Confidence":
        others = dict(saved)
        fields = others.pop("fields", None)
        familiarity = others.pop("familiarity", None)
        return cls(
            outputs=Calibration(**others) if others else None,
            fields=Calibration(**fields) if fields else None,
            familiarity=Familiarity.from_json(familiarity) if familiarity else None,
        )
