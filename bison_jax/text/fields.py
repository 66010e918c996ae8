"""Sources of several fields: a line for each, which starts with a label and a colon.

The model sees [SEP] in the colon's place. No text gives that token, so none can open a field.
"""

import itertools
from collections.abc import Iterable, Sequence

from bison_jax.errors import UserError
from bison_jax.text.tokenizer import Tokenizer


def as_text(fields: Iterable[tuple[str, str]]) -> str:
    """From labels and their texts. Empty ones are left out."""
    return "\n".join(f"{label}: {' '.join(text.split())}" for label, text in fields if text.strip())


def check(text: str, labels: Sequence[str]) -> None:
    """Of a whole source. A model without fields has no labels."""
    for line in _lines(text) if labels else ():
        label, colon, _ = line.partition(":")
        if not colon or label.strip().lower() not in labels:
            raise UserError(
                f"This model reads fields, and the line {line[:40]!r} is none. Start each line of "
                f"a source with one of {' '.join(f'{label}:' for label in labels)}"
            )


def encode(tokenizer: Tokenizer, labels: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
    """Whole, and without [CLS] and the closing [SEP]."""
    if not labels:
        return tokenizer.encode(texts)
    openings = dict(zip(labels, tokenizer.encode(labels), strict=True))
    parts = [[line.partition(":") for line in _lines(text)] for text in texts]
    bodies = iter(tokenizer.encode([f" {body.strip()}" for lines in parts for *_, body in lines]))

    def field(label: str) -> list[int]:
        # The first or last line of a very long source may have been cut.
        return [*openings.get(label.strip().lower(), ()), tokenizer.special.sep, *next(bodies)]

    return [list(itertools.chain(*(field(label) for label, *_ in lines))) for lines in parts]


def located(tokenizer: Tokenizer, labels: Sequence[str], text: str) -> list[tuple[int, int, int]]:
    """The tokens that `encode` gives, each with where in the text it starts and ends."""
    if not labels:
        return tokenizer.located([text])[0]
    found, line_start = [], 0
    for line in text.splitlines(keepends=True):
        if line.strip():
            label, _, body = line.partition(":")
            colon = line_start + len(label)
            opening, inside = tokenizer.located([label.strip().lower(), f" {body.strip()}"])
            found += [(token, line_start, colon) for token, *_ in opening]
            found.append((tokenizer.special.sep, colon, colon + 1))
            space = colon + len(body) - len(body.lstrip())  # where the added one would stand
            found += [(token, space + max(start, 1), space + end) for token, start, end in inside]
        line_start += len(line)
    return found


def label_ids(tokenizer: Tokenizer, labels: Sequence[str]) -> tuple[int, ...]:
    """The token of each label that stands before the [SEP]."""
    ids = tuple(tokens[-1] for tokens in tokenizer.encode(labels))
    if len(set(ids)) < len(ids):
        raise UserError(
            f"This tokeniser cannot tell {', '.join(labels)} apart. Take another model."
        )
    return ids


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]
