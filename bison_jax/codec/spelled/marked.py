"""This is the codec of models of format 3."""

from collections.abc import Sequence

from bison_jax.codec.spelled import SpelledCodec, exact
from bison_jax.settings import Settings

_SPECIAL_TOKENS_IN_SOURCE = 2  # [CLS] and [SEP]


class MarkedCodec(SpelledCodec):
    """A target has marks wherever the rules of spelling would go wrong."""

    needs_marks = True

    @staticmethod
    def suits(settings: Settings) -> bool:
        return settings.exact_text

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        clipped_sources = [self.clipped(source) for source in sources]
        copyable = self._sources_with_copyable_unknowns(list(set(clipped_sources)))
        pairs = [
            exact.TextPair(source, target, copies_unknown=source in copyable)
            for source, target in zip(clipped_sources, targets, strict=False)
        ]
        return exact.encode(self.tokenizer, self.spelling, pairs)

    def _sources_with_copyable_unknowns(self, sources: list[str]) -> set[str]:
        """Returns the sources whose unknown tokens the model can copy. It must see them uncut."""
        if not (self.settings.pointer and self.settings.vocabulary == "targets"):
            return set()
        # While the limits are not set, take the lowest that the data could give a source.
        target_limit = self.settings.max_target_length or self.positions // 2
        source_limit = self.settings.max_source_length or self.positions - target_limit
        room = source_limit - _SPECIAL_TOKENS_IN_SOURCE
        encoded = self.tokenizer.encode(sources)
        return {source for source, ids in zip(sources, encoded, strict=True) if len(ids) <= room}
