"""A trained model: texts in, generations out."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tqdm.auto import tqdm

from bison_jax.config import Config, check_value, flatten
from bison_jax.data.files import checked_text
from bison_jax.decoding import strategies
from bison_jax.decoding.batching import Decoder, decode_sources
from bison_jax.decoding.layouts import BlockLayout, FullLayout, Layout
from bison_jax.errors import UserError
from bison_jax.models import bert
from bison_jax.tasks import TASKS
from bison_jax.text.tokenizer import Tokenizer

_WINDOW = 8192  # sources in memory at a time; within a window they are sorted into buckets


@dataclass(frozen=True)
class Generation:
    source: str
    text: str
    token_ids: list[int]  # without the closing [SEP]
    order: list[int]  # the step, from 0, at which each token was uncovered
    truncated: bool  # the source was cut


@dataclass(frozen=True)
class Settings:
    """What a model must know of its training in order to generate; saved as bison.json."""

    task: str
    source_column: str
    target_column: str
    max_source_length: int
    max_target_length: int
    layout: str
    block_size: int
    dtype: str
    strategy: str
    batch_size: int | None

    @classmethod
    def of(cls, config: Config) -> "Settings":
        values = flatten(asdict(config))
        return cls(**{name: values[key] for name, key in CONFIG_KEYS.items()})

    def decoding_layout(self, encoder: bert.BertConfig) -> Layout:
        slot_count = self.max_target_length
        if self.layout == "full":
            return FullLayout(encoder, slot_count)
        return BlockLayout(encoder, slot_count, min(self.block_size, slot_count))


CONFIG_KEYS = {
    "task": "data.task",
    "source_column": "data.source",
    "target_column": "data.target",
    "max_source_length": "data.max_source_length",
    "max_target_length": "data.max_target_length",
    "layout": "model.layout",
    "block_size": "model.block_size",
    "dtype": "model.dtype",
    "strategy": "decode.strategy",
    "batch_size": "decode.batch_size",
}


class Model:
    """Get one from `bison_jax.load`. Its public methods are `generate` and `stream`."""

    def __init__(
        self,
        encoder: bert.BertConfig,
        params: bert.Params,  # replicated over the devices
        tokenizer: Tokenizer,
        settings: Settings,
    ) -> None:
        self._encoder, self._params = encoder, params
        self._tokenizer, self._settings = tokenizer, settings

    def generate(
        self,
        sources: Iterable[str],
        *,
        strategy: str | strategies.Choose | None = None,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> list[Generation]:
        """One generation per source, in order.

        `strategy` is a name, "module:function" or a function (docs/strategies.md), and
        `batch_size` the number of examples worked on at once. Both default to the model's own.
        """
        return list(
            self.stream(sources, strategy=strategy, batch_size=batch_size, progress=progress)
        )

    def stream(
        self,
        sources: Iterable[str],
        *,
        strategy: str | strategies.Choose | None = None,
        batch_size: int | None = None,
        progress: bool = False,
    ) -> Iterator[Generation]:
        """As `generate`, but lazily, so that memory does not grow with the number of sources."""
        if isinstance(sources, str):
            raise UserError("sources must be a list of texts. Write [text] for a single one.")
        check_value("decode.batch_size", batch_size, name="batch_size")
        decoder = self._decoder(strategy)
        return self._stream(sources, decoder, batch_size or self._settings.batch_size, progress)

    def _decoder(self, strategy: str | strategies.Choose | None) -> Decoder:
        settings = self._settings
        # Opening somebody's model must never run code that its files name.
        if strategy is None and ":" in settings.strategy:
            raise UserError(
                f"This model was scored with the custom strategy {settings.strategy}, which is "
                "not imported unasked. Name it, or another one, with --strategy."
            )
        resolved = strategies.resolve(settings.strategy if strategy is None else strategy)
        layout = settings.decoding_layout(self._encoder)
        strategies.check(resolved, layout.block_size, self._encoder.vocab_size)
        return Decoder(layout, self._tokenizer.special, resolved, settings.max_source_length)

    def _stream(
        self, sources: Iterable[str], decoder: Decoder, batch_size: int | None, progress: bool
    ) -> Iterator[Generation]:
        keep_end = TASKS[self._settings.task].keep_source_end
        texts = map(_checked_source, itertools.count(1), sources)
        with tqdm(desc="generate", unit=" examples", leave=False, disable=not progress) as bar:
            while window := list(itertools.islice(texts, _WINDOW)):
                bar.total = bar.n + len(window)
                bar.refresh()
                encoded = self._tokenizer.encode_sources(window, decoder.source_limit, keep_end)
                ids = [source.ids for source in encoded]
                outputs = {}
                for ready in decode_sources(decoder, self._params, ids, batch_size):
                    outputs.update(ready)
                    bar.update(len(ready))
                for index, source in enumerate(window):
                    token_ids, order, _ = outputs[index]
                    text = self._tokenizer.decode(token_ids)
                    yield Generation(source, text, token_ids, order, encoded[index].was_cut)


def _checked_source(number: int, source: Any) -> str:
    if not isinstance(source, str):
        raise UserError(f"Source {number} must be text, not {type(source).__name__}.")
    return checked_text(source, f"Source {number}")
