"""Names the columns that are read beside those which a user asks for."""

from bison_jax.data import chats, columns, label_files, verdicts


def is_read(column: str) -> bool:
    """Tells whether a column may hold a row's id, labeller, system message or verdict."""
    name = columns.normalize_name(column)
    is_of_the_row = name in ("id", label_files.LABELLED_BY)
    return is_of_the_row or name in chats.SYSTEM_COLUMNS or verdicts.is_verdict_column(name)
