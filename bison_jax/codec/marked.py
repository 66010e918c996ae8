"""The codec of format 3: targets have marks wherever the rules of spelling would go wrong."""

from collections.abc import Sequence

from bison_jax.codec.spelled import Spelled
from bison_jax.settings import Settings
from bison_jax.text import exact


class Marked(Spelled):
    needs_marks = True

    @staticmethod
    def suits(settings: Settings) -> bool:
        return settings.exact_text

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        sources = list(map(self.clipped, sources))
        copyable = self._copyable(list(set(sources)))
        pairs = list(map(exact.Pair, sources, targets, map(copyable.__contains__, sources)))
        return exact.encode(self.tokenizer, self.learnt, pairs)

    def _copyable(self, sources: list[str]) -> set[str]:
        """Those whose unknown tokens can be copied, for which the model must see all of them."""
        if not (self.settings.pointer and self.settings.vocabulary == "targets"):
            return set()
        # While the limits are not set, the lowest that the data could lead to.
        slot_count = self.settings.max_target_length or self.positions // 2
        room = (self.settings.max_source_length or self.positions - slot_count) - 2
        encoded = zip(sources, self.tokenizer.encode(sources), strict=True)
        return {source for source, ids in encoded if len(ids) <= room}
