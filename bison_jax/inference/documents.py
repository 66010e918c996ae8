"""Splits a source into the pieces that a model reads, and joins their outputs in one generation."""

from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.codec import Codec
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.inference.jobs import Output
from bison_jax.text import pieces
from bison_jax.text.codes import token_of
from bison_jax.text.template import Template
from bison_jax.text.tokenizer import Encoded

_SPECIAL_TOKENS_PER_SOURCE = 2  # [CLS] and [SEP]
_MAX_TOKENS_PER_CHARACTER = 4  # one for each byte of UTF-8


class Document(NamedTuple):
    """A document is a source in pieces. It has none if it is blank, or if it has an error."""

    source: str
    texts: Sequence[str] = ()  # the text of each piece
    read: Sequence[Encoded] = ()  # each piece as the network reads it
    gaps: Sequence[str] = ("", "")  # the white space before, between and after the pieces
    error: str | None = None

    def generation(
        self,
        codec: Codec,
        outputs: Sequence[Output],  # one for each piece
        template: Template,
        sample: int,
        max_length: int | None,
    ) -> Generation:
        """Joins the outputs with the source's white space, up to `max_length` tokens in all."""
        parts = [self.gaps[0]]
        codes: list[int] = []
        order: list[int] = []
        log_probs: list[float] = []
        score = 0.0
        is_finished = self.error is None
        for piece_text, output, gap in zip(self.texts, outputs, self.gaps[1:], strict=False):
            if max_length and len(codes) + len(output.token_ids) > max_length:
                output = output.first(max_length - len(codes))
                gap = ""
            parts.append(codec.decode(output.token_ids, piece_text, template.typed))
            parts.append(gap)

            shown = output.spelled_as(codec.shown_tokens(output.token_ids))
            first_step = len(order)  # A piece's steps are numbered on from the pieces before it.
            codes += shown.token_ids
            order += [first_step + step for step in shown.order]
            log_probs += shown.log_probs
            score += output.score
            if not output.finished:
                is_finished = False
                if len(codes) == max_length:
                    break
        text = "".join(parts)

        # A template or a limit on the length is the user's own doing, and no fault of the model.
        is_cut_by_user = bool(max_length) and not is_finished
        if outputs and not template.ids and not is_cut_by_user:
            fault = codec.output_fault(text)
            if fault:
                return self._faulty_generation(fault, sample)

        return Generation(
            source=self.source,
            text=text,
            token_ids=[token_of(code) for code in codes],
            order=order,
            truncated=any(piece.was_cut for piece in self.read),
            tokens=codec.tokenizer.labels(codes),
            log_probs=log_probs,
            sample=sample,
            score=score,
            finished=is_finished,
            error=self.error,
            codes=codes,
            pieces=len(outputs),
        )

    def _faulty_generation(self, fault: str, sample: int) -> Generation:
        return Generation(
            source=self.source,
            text="",
            token_ids=[],
            order=[],
            truncated=False,
            sample=sample,
            finished=False,
            error=fault,
        )


def read(codec: Codec, source: str, *, cut: bool | None, is_whole: bool = False) -> Document:
    """Encodes a source, in pieces if it is long and the model splits such sources.

    `cut` says whether a piece that does not fit is cut, or else is an error. None leaves that to
    the model's settings. With `is_whole` the source is one piece, however long or blank it is.
    """
    statistics = codec.statistics
    is_blank = not source.strip()
    if is_blank and not is_whole and not statistics.reads_blanks:
        return Document(source)

    texts = [source]
    gaps = ["", ""]
    encoded = codec.encode_sources(texts)
    may_split = statistics.split_above > 0 and not is_whole
    is_long = len(source) > statistics.split_above or encoded[0].was_cut
    if may_split and is_long and not is_blank:
        parts = list(pieces.split(source, piece_length(codec)))
        gaps = parts[::2]
        texts = parts[1::2]
        encoded = codec.encode_sources(texts)

    may_cut = codec.settings.cuts_sources if cut is None else cut
    if not may_cut and any(piece.was_cut for piece in encoded):
        return Document(source, error=_too_long_message(codec, may_split))
    return Document(source, texts, encoded, gaps)


def max_piece_tokens(codec: Codec) -> int:
    """Returns how many tokens of text the model reads at once."""
    return codec.settings.max_source_length - _SPECIAL_TOKENS_PER_SOURCE


def piece_length(codec: Codec) -> int:
    """Returns the most characters of a piece with several sentences, which always fit."""
    always_fitting = max_piece_tokens(codec) // _MAX_TOKENS_PER_CHARACTER
    return min(codec.statistics.piece_length, always_fitting)


def refusal(document: Document, index: int) -> UserError:
    """Returns the document's error as an exception that says which source it is about."""
    return UserError(f"Source {index + 1} (index {index}): {document.error}")


def _too_long_message(codec: Codec, may_split: bool) -> str:
    has = "has a sentence of" if may_split else "has"
    dropped_side = "start" if codec.keeps_source_end else "end"
    return (
        f"The source {has} more than the {max_piece_tokens(codec)} tokens that this "
        f"model reads. Shorten it, or set cut (--cut) to drop its {dropped_side}."
    )
