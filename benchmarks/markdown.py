"""Formats the lines of Markdown tables."""


def header(*titles: str) -> str:
    """Returns a table's first two lines: the titles, and the rule below them."""
    rule = "|" + "---|" * len(titles)
    return f"{row(*titles)}\n{rule}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
