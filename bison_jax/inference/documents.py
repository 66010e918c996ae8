"""Splits a source into the pieces that a model reads, and joins their outputs in one generation."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.codec import Codec, FormedCodec, RecordCodec
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.inference.jobs import Output
from bison_jax.records.field_scores import scores_by_key
from bison_jax.records.values import python_value
from bison_jax.text.caution import Caution, undo_doubtful_edits
from bison_jax.text.codes import token_of
from bison_jax.text.splitting import Splitting, split_source
from bison_jax.text.template import Template
from bison_jax.text.tokenizer import Encoded

_SPECIAL_TOKENS_PER_SOURCE = 2  # [CLS] and [SEP]
_MAX_TOKENS_PER_CHARACTER = 4  # one for each byte of UTF-8


class Document(NamedTuple):
    """A document is a source in pieces. It has none if nothing is to be read, or with an error."""

    source: str
    texts: Sequence[str] = ()  # the text of each piece
    read: Sequence[Encoded] = ()  # each piece as the network reads it
    gaps: Sequence[str] = ("", "")  # what passes through before, between and after the pieces
    error: str | None = None
    is_whole: bool = False  # If it is true, the output is the model's own, with nothing undone.

    def generation(
        self,
        codec: Codec,
        outputs: Sequence[Output],  # one for each piece
        template: Template,
        sample: int,
        max_length: int | None,
    ) -> Generation:
        """Joins the outputs with the source's gaps, up to `max_length` tokens in all."""
        parts = [self.gaps[0]]
        codes: list[int] = []
        order: list[int] = []
        log_probs: list[float] = []
        piece_lengths: list[int] = []
        score = 0.0
        is_finished = self.error is None
        for index, output in enumerate(outputs):
            gap = self.gaps[index + 1]
            if not self.is_whole:
                output = _without_doubtful_edits(codec, self.read[index], output)
            if max_length and len(codes) + len(output.token_ids) > max_length:
                output = output.first(max_length - len(codes))
                gap = ""
            parts.append(codec.decode(output.token_ids, self.texts[index], template.typed))
            parts.append(gap)

            shown = output.spelled_as(codec.shown_tokens(output.token_ids))
            first_step = len(order)  # A piece's steps are numbered on from the pieces before it.
            codes += shown.token_ids
            piece_lengths.append(len(shown.token_ids))
            order += [first_step + step for step in shown.order]
            log_probs += shown.log_probs
            score += output.score
            if not output.finished:
                is_finished = False
                if len(codes) == max_length:
                    break
        text = "".join(parts)
        is_unfamiliar = any(output.is_unfamiliar for output in outputs)

        # A template or a limit on the length is the user's own doing, and no fault of the model.
        is_cut_by_user = bool(max_length) and not is_finished
        if outputs and not template.ids and not is_cut_by_user:
            fault = codec.output_fault(text)
            if fault:
                return self._faulty_generation(fault, sample, is_unfamiliar)

        value = None if codec.json_keys is None else python_value(text)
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
            value=value,
            unfamiliar=is_unfamiliar,
            codes=codes,
            piece_scores=[output.score for output in outputs],
            field_scores=_field_scores(codec, value, outputs),
            passes=sum(output.steps for output in outputs),
            piece_lengths=piece_lengths,
        )

    def _faulty_generation(self, fault: str, sample: int, is_unfamiliar: bool) -> Generation:
        return Generation(
            source=self.source,
            text="",
            token_ids=[],
            order=[],
            truncated=False,
            sample=sample,
            finished=False,
            error=fault,
            unfamiliar=is_unfamiliar,
        )


def read(codec: Codec, source: str, *, cut: bool | None, is_whole: bool = False) -> Document:
    """Encodes a source, in pieces if the model splits such sources.

    `cut` says whether a piece that does not fit is cut, or else is an error. None leaves that to
    the model's settings. With `is_whole` the source is one piece, however long or blank it is.
    """
    if not source.strip() and not is_whole and not codec.statistics.reads_blanks:
        return Document(source)

    @functools.cache
    def encode(text: str) -> Encoded:
        (encoded,) = codec.encode_sources([text])
        return encoded

    splitting = Splitting() if is_whole else splitting_of(codec)
    parts = split_source(source, splitting, fits=lambda text: not encode(text).was_cut)
    texts = parts[1::2]
    encoded = [encode(text) for text in texts]

    may_cut = codec.settings.cuts_sources if cut is None else cut
    if not may_cut and any(piece.was_cut for piece in encoded):
        return Document(source, error=_too_long_message(codec, splitting.split_above > 0))
    return Document(source, texts, encoded, gaps=parts[::2], is_whole=is_whole)


def max_piece_tokens(codec: Codec) -> int:
    """Returns how many tokens of text the model reads at once."""
    return codec.settings.max_source_length - _SPECIAL_TOKENS_PER_SOURCE


def splitting_of(codec: Codec) -> Splitting:
    """Returns how the model's sources are taken apart. A piece of several sentences always fits."""
    measured = Splitting._make(getattr(codec.statistics, name) for name in Splitting._fields)
    always_fitting = max_piece_tokens(codec) // _MAX_TOKENS_PER_CHARACTER
    return measured._replace(piece_length=min(measured.piece_length, always_fitting))


def caution_of(codec: Codec) -> Caution:
    return Caution._make(getattr(codec.statistics, name) for name in Caution._fields)


def refusal(document: Document, index: int) -> UserError:
    """Returns the document's error as an exception that says which source it is about."""
    return UserError(f"Source {index + 1} (index {index}): {document.error}")


def _field_scores(
    codec: Codec, value: object, outputs: Sequence[Output]
) -> dict[str, float] | None:
    if not (isinstance(codec, RecordCodec) and isinstance(value, dict)):
        return None
    (output,) = outputs  # A source of records is never split.
    first_token = codec.tokenizer.first_phrase
    written = (output.token_ids, output.closed_log_probs)
    return scores_by_key(value, *written, first_token, codec.schema, codec.forms.decode)


def _without_doubtful_edits(codec: Codec, piece: Encoded, output: Output) -> Output:
    """Returns the output with such edits undone. Its score stays that of what the model wrote."""
    is_from_left = output.order == list(range(len(output.order)))
    if not (isinstance(codec, FormedCodec) and output.finished and is_from_left):
        return output
    codes, log_probs = undo_doubtful_edits(
        source=piece.ids[1:-1],
        output=output.token_ids,
        log_probs=output.closed_log_probs,
        bytes_of=codec.forms.bytes_of,
        caution=caution_of(codec),
    )
    return output._replace(token_ids=codes, order=list(range(len(codes))), log_probs=log_probs)


def _too_long_message(codec: Codec, may_split: bool) -> str:
    has = "has a sentence of" if may_split else "has"
    dropped_side = "start" if codec.keeps_source_end else "end"
    return (
        f"The source {has} more than the {max_piece_tokens(codec)} tokens that this "
        f"model reads. Shorten it, or set cut (--cut) to drop its {dropped_side}."
    )
