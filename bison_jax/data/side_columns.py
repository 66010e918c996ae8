"""Names the columns that are read beside those which a user asks for."""

from bison_jax.data import chats, columns, verdicts


def is_read(column: str) -> bool:
    """Tells whether a column may hold a row's id, its system message or a reviewer's verdict."""
    name = columns.normalize_name(column)
    return name == "id" or name in chats.SYSTEM_COLUMNS or verdicts.is_verdict_column(name)
