"""A source as the pieces that a model reads, and their outputs as one generation."""

from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.codec import Codec
from bison_jax.errors import UserError
from bison_jax.inference.batching import Output
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.generation import Generation
from bison_jax.text import pieces
from bison_jax.text.codes import token_of
from bison_jax.text.template import Template
from bison_jax.text.tokenizer import Encoded


class Document(NamedTuple):
    source: str
    texts: Sequence[str] = ()  # of its pieces; none if it is blank, or has an error
    read: Sequence[Encoded] = ()  # likewise
    gaps: Sequence[str] = ("", "")  # the white space before, between and after them
    error: str | None = None

    def generation(
        self,
        codec: Codec,
        outputs: Sequence[Output],  # one for each piece
        template: Template,
        sample: int,
        max_length: int | None,
        calibration: Calibration | None,
    ) -> Generation:
        texts, codes, order, log_probs = [self.gaps[0]], list[int](), list[int](), list[float]()
        is_finished, score = self.error is None, 0.0
        for text, output, gap in zip(self.texts, outputs, self.gaps[1:], strict=False):
            if max_length and len(codes) + len(output.token_ids) > max_length:
                output, gap = output.first(max_length - len(codes)), ""
            texts += [codec.decode(output.token_ids, text, template.typed), gap]
            shown, steps = output.spelled_as(codec.shown_tokens(output.token_ids)), len(order)
            codes += shown.token_ids
            order += [steps + step for step in shown.order]
            log_probs += shown.log_probs
            is_finished, score = is_finished and output.finished, score + output.score
            if max_length == len(codes) and not output.finished:
                break
        # A template or a limit on the length is the user's own doing.
        is_checked = outputs and not template.ids and (is_finished or not max_length)
        if is_checked and (fault := codec.fault("".join(texts))):
            return Generation(
                self.source, "", [], [], False, sample=sample, finished=False, error=fault
            )
        p_correct = None
        if calibration and outputs and not template.ids:
            p_correct = calibration.p_correct([x.score for x in outputs]) if is_finished else 0.0
        return Generation(
            source=self.source,
            text="".join(texts),
            token_ids=list(map(token_of, codes)),
            order=order,
            truncated=any(each.was_cut for each in self.read),
            tokens=codec.tokenizer.labels(codes),
            log_probs=log_probs,
            sample=sample,
            score=score,
            finished=is_finished,
            p_correct=p_correct,
            error=self.error,
            codes=codes,
            pieces=len(outputs),
        )


def read(codec: Codec, source: str, *, cut: bool | None, is_whole: bool = False) -> Document:
    """With `is_whole` it is one piece, however long or blank it is."""
    statistics, gaps, texts = codec.statistics, ["", ""], [source]
    if not (is_whole or statistics.reads_blanks or source.strip()):
        return Document(source)
    encoded = codec.encode_sources(texts)
    is_long = len(source) > statistics.split_above or encoded[0].was_cut
    if statistics.split_above and is_long and source.strip() and not is_whole:
        parts = list(pieces.split(source, piece_length(codec)))
        gaps, texts = parts[::2], parts[1::2]
        encoded = codec.encode_sources(texts)
    may_cut = codec.settings.cuts_sources if cut is None else cut
    if may_cut or not any(each.was_cut for each in encoded):
        return Document(source, texts, encoded, gaps)
    what = "has a sentence of" if statistics.split_above and not is_whole else "has"
    lost = "start" if codec.keeps_source_end else "end"
    error = (
        f"The source {what} more than the {codec.settings.max_source_length - 2} tokens that this "
        f"model reads. Shorten it, or set cut (--cut) to drop its {lost}."
    )
    return Document(source, error=error)


def piece_length(codec: Codec) -> int:
    """A character takes at most four tokens, so sentences that stay together always fit."""
    return min(codec.statistics.piece_length, (codec.settings.max_source_length - 2) // 4)


def refusal(document: Document, index: int) -> UserError:
    return UserError(f"Source {index + 1} (index {index}): {document.error}")
