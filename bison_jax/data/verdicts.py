"""Finds the rows that were turned down in an annotation tool, whose targets must not be learnt.

Throughout, `cells` holds a record by its normalised names.
"""

import functools
import re
from collections.abc import Collection

from bison_jax.data import chats
from bison_jax.data.examples import Record
from bison_jax.errors import UserError

_PRODIGY_COLUMNS = ("_input_hash", "_task_hash")
_PRODIGY_REJECTIONS = ("reject", "ignore")
_FLAG_COLUMNS = ("rejected", "is_rejected", "was_cancelled")
_VERDICT_COLUMN = re.compile(r"answer|verdict|review|(.*[ ._])?status")
_REJECTIONS = ("reject", "rejected", "discarded")
_MAX_VERDICT_CHARACTERS = 20


@functools.lru_cache(maxsize=1024)
def is_verdict_column(name: str) -> bool:
    """Tells whether a column of this normalised name may say that a row is rejected."""
    return name in (*_PRODIGY_COLUMNS, *_FLAG_COLUMNS) or bool(_VERDICT_COLUMN.fullmatch(name))


def accepted_part(cells: Record, used_names: Collection[str], place: str) -> Record | None:
    """Returns the record without its rejected annotations, or None if all of it is rejected.

    A verdict that may as well be about the row's subject, such as an order, is refused.
    """
    is_from_prodigy = any(name in cells for name in _PRODIGY_COLUMNS)
    verdicts = {
        name: _words(value)
        for name, value in cells.items()
        if is_verdict_column(name) and name not in used_names
    }
    if is_from_prodigy and not verdicts.get("answer", set()).isdisjoint(_PRODIGY_REJECTIONS):
        return None
    if any("true" in verdicts.get(name, ()) for name in _FLAG_COLUMNS):
        return None
    if _has_weightless_answer(cells.get("messages")):
        return None
    for name, words in verdicts.items():
        if rejections := words.intersection(_REJECTIONS):
            raise UserError(
                f"{place}: {name!r} is {min(rejections)!r}. If that means that the target is "
                "wrong, delete such rows. If it does not, delete or rename that column."
            )

    annotations = cells.get("annotations")
    if not (isinstance(annotations, list) and annotations):
        return cells
    accepted = [annotation for annotation in annotations if not _is_cancelled(annotation)]
    return cells | {"annotations": accepted} if accepted else None


def _words(value: object) -> set[str]:
    """Returns a cell's verdicts in lower case. Argilla has a list, with one for each person."""
    values = value if isinstance(value, list) else [value]
    plain_values = [member for member in values if isinstance(member, (str, bool))]
    return {str(member)[:_MAX_VERDICT_CHARACTERS].strip().lower() for member in plain_values}


def _has_weightless_answer(messages: object) -> bool:
    """In OpenAI's files for training, the weight 0 marks an answer that is not to be learnt."""
    return chats.is_chat(messages) and messages[-1].get("weight") == 0


def _is_cancelled(annotation: object) -> bool:
    """Tells whether a person skipped this annotation of Label Studio, or a reviewer rejected it."""
    if not isinstance(annotation, dict):
        return False
    return annotation.get("was_cancelled") is True or annotation.get("last_action") == "rejected"
