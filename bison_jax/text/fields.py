"""A source may have several fields: a line for each, which starts with a label and a colon.

    question: May I sell honey?
    rule: You must keep bees.

The model sees [SEP] in the colon's place. No text gives that token, so none can open a field.
A model without fields has no labels, and the functions here then treat a source as plain text.
"""

from collections.abc import Iterable, Sequence

from bison_jax.errors import UserError
from bison_jax.text.tokenizer import LocatedToken, Tokenizer

_MAX_QUOTED_CHARACTERS = 40  # of a line, in an error


def as_text(fields: Iterable[tuple[str, str]]) -> str:
    """Writes pairs of a label and a text as a source. Empty fields are left out."""
    lines = []
    for label, text in fields:
        one_line = " ".join(text.split())
        if one_line:
            lines.append(f"{label}: {one_line}")
    return "\n".join(lines)


def check(text: str, labels: Sequence[str]) -> None:
    """Raises a `UserError` unless every line of a whole source starts with one of the labels."""
    if not labels:
        return
    for line in _nonblank_lines(text):
        label, colon, _ = line.partition(":")
        if not colon or label.strip().lower() not in labels:
            openings = " ".join(f"{allowed}:" for allowed in labels)
            raise UserError(
                f"This model reads fields, and the line {line[:_MAX_QUOTED_CHARACTERS]!r} is none. "
                f"Start each line of a source with one of {openings}"
            )


def encode(tokenizer: Tokenizer, labels: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
    """Returns each source's tokens, uncut and without [CLS] and the closing [SEP]."""
    if not labels:
        return tokenizer.encode(texts)

    # The bodies of all fields are tokenised in one batch, which is faster.
    source_indices = []
    line_labels = []
    bodies = []
    for index, text in enumerate(texts):
        for line in _nonblank_lines(text):
            label, body = _split_field(line)
            source_indices.append(index)
            line_labels.append(label)
            bodies.append(body)

    ids_by_label = dict(zip(labels, tokenizer.encode(labels), strict=True))
    encoded_bodies = tokenizer.encode(bodies)
    encoded: list[list[int]] = [[] for _ in texts]
    for index, label, body_ids in zip(source_indices, line_labels, encoded_bodies, strict=True):
        # The first or last line of a very long source may have been cut, and have lost its label.
        opening_ids = ids_by_label.get(label, [])
        encoded[index] += [*opening_ids, tokenizer.special.sep, *body_ids]
    return encoded


def located(tokenizer: Tokenizer, labels: Sequence[str], text: str) -> list[LocatedToken]:
    """Returns the tokens that `encode` gives, with the offsets at which they start and end."""
    if not labels:
        return tokenizer.located([text])[0]
    tokens = []
    line_start = 0
    for line in text.splitlines(keepends=True):
        if line.strip():
            tokens += _locate_field(tokenizer, line, line_start)
        line_start += len(line)
    return tokens


def _locate_field(tokenizer: Tokenizer, line: str, line_start: int) -> list[LocatedToken]:
    typed_label, _, typed_body = line.partition(":")
    colon = line_start + len(typed_label)
    # The body's offsets count from the space that `_split_field` puts before it. In the text,
    # that space would stand just before the body's first visible character.
    added_space = colon + len(typed_body) - len(typed_body.lstrip())

    label_tokens, body_tokens = tokenizer.located(_split_field(line))
    tokens = [(token, line_start, colon) for token, _, _ in label_tokens]
    tokens.append((tokenizer.special.sep, colon, colon + 1))
    for token, start, end in body_tokens:
        tokens.append((token, added_space + max(start, 1), added_space + end))
    return tokens


def label_ids(tokenizer: Tokenizer, labels: Sequence[str]) -> tuple[int, ...]:
    """Returns each label's last token, which is the one that stands before the [SEP]."""
    ids = tuple(tokens[-1] for tokens in tokenizer.encode(labels))
    if len(set(ids)) < len(ids):
        raise UserError(
            f"This tokeniser cannot tell {', '.join(labels)} apart. Take another model."
        )
    return ids


def _split_field(line: str) -> tuple[str, str]:
    """Returns a line's label and body as they are tokenised: "Rule :x " gives "rule" and " x"."""
    label, _, body = line.partition(":")
    return label.strip().lower(), f" {body.strip()}"


def _nonblank_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]
