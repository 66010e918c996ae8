"""An empty target may be a row that nobody has labelled yet, or say that the answer is nothing."""

import logging

from bison_jax.data.examples import Example

_log = logging.getLogger(__name__)


def to_learn_from(rows: list[Example], keeps_empty: bool) -> list[Example]:
    """Returns the rows that have a target, and with `keeps_empty` those whose answer is nothing.

    An empty target is never kept for a source that has another, since it then only pads a table.
    """
    answered_sources = {row.source for row in rows if _has_target(row)}
    kept = []
    unanswered_count = 0
    for row in rows:
        if _has_target(row):
            kept.append(row)
        elif row.source not in answered_sources:
            unanswered_count += 1
            is_blank_row = not row.source.strip()
            if keeps_empty and not is_blank_row:
                kept.append(row._replace(target=""))

    skipped_count = len(rows) - len(kept)
    if unanswered_count and not keeps_empty:
        _log.warning(
            f"Skipped {skipped_count} training rows without a target, of {len(rows)}. If the right "
            "answer to them is nothing, keep them: add --config.data.keep_empty_targets=true."
        )
    elif skipped_count:
        _log.warning("Skipped %d training rows without a target.", skipped_count)
    return kept


def _has_target(row: Example) -> bool:
    return bool(row.target and row.target.strip())
