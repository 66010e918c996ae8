"""A trained model: texts in, generations out."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding.strategies import Given
from bison_jax.errors import UserError
from bison_jax.inference.batching import Decoder, Job, Output
from bison_jax.inference.generation import Generation, Generations
from bison_jax.inference.journal import Journal
from bison_jax.inference.likelihood import Likelihood, of_pairs
from bison_jax.inference.request import make_options, unhonoured
from bison_jax.inference.spec import ModelSpec
from bison_jax.models.layers import Params
from bison_jax.runtime import log

if TYPE_CHECKING:
    from bison_jax.inference.analysis.analysis import Analysis

_log = logging.getLogger(__name__)
_WINDOW = 8192  # outputs in memory at a time; within a window they are sorted into buckets


class Model:
    """Get one from `bison_jax.load`. Several threads may use it at once."""

    def __init__(self, spec: ModelSpec, params: Params, journal: Journal | None = None) -> None:
        self._spec = spec
        self._params = params  # replicated over the devices
        self._journal = journal
        self._warned: set[str] = set()

    def generate(
        self,
        sources: Iterable[str],
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> list[Generation]:
        """One generation per source, in order; with `samples` or `best`, so many in a row.

        `strategy` is a name, "module:function" or a function, and `batch_size` the number of
        examples worked on at once. Both default to the model's own. The controls are temperature,
        top_k, top_p, samples, seed, min_length, no_repeat_ngram, beams, best, length_penalty,
        drafts and template (docs/generation.md).
        """
        decoder = self._decoder(strategy, batch_size, controls)
        return Generations(self._stream(sources, decoder, progress))

    def stream(
        self,
        sources: Iterable[str],
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> Iterator[Generation]:
        """As `generate`, but lazily, so that memory does not grow with the number of sources."""
        return self._stream(sources, self._decoder(strategy, batch_size, controls), progress)

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[Likelihood]:
        """How probable each target is after its source, token by token from left to right."""
        sources, targets = list(_checked("Source", sources)), list(_checked("Target", targets))
        if len(sources) != len(targets):
            raise UserError(
                f"There are {len(sources)} sources and {len(targets)} targets. Give one for each."
            )
        return of_pairs(self._spec, self._params, sources, targets) if sources else []

    def warm_up(
        self,
        most_sources: int = 1,
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        **controls: Any,
    ) -> None:
        """Compiles now what calls with these arguments, and up to so many sources, will need."""
        check_value("train.epochs", most_sources, name="most_sources")
        decoder = self._decoder(strategy, batch_size, controls)
        decoder.warm_up(min(most_sources * decoder.options.samples, _WINDOW))

    def analyze(self, sources: Iterable[str], layer: int | None = None) -> "Analysis":
        """Generates left to right, and measures where `layer` looks: the last, or one from 1 up."""
        from bison_jax.inference.analysis.analysis import Analysis  # Matplotlib takes a second.

        return Analysis(self._spec, self._params, self.generate, sources, layer)

    def _decoder(self, strategy: Given | None, batch_size: int | None, controls: dict) -> Decoder:
        options = make_options(self._spec, strategy, batch_size, **controls)
        for warning in sorted(set(unhonoured(self._spec, options)) - self._warned):
            self._warned.add(warning)
            _log.warning("%s", warning)
        limit = self._spec.settings.max_source_length
        return Decoder(self._spec.network, self._params, options, limit, self._journal)

    def _stream(
        self, sources: Iterable[str], decoder: Decoder, progress: bool
    ) -> Iterator[Generation]:
        texts = _checked("Source", sources)
        requests = ((text, sample) for text in texts for sample in range(decoder.options.samples))

        def in_windows() -> Iterator[Generation]:
            bar = log.progress(desc="generate", unit=" examples", leave=False, disable=not progress)
            with bar:
                while window := list(itertools.islice(requests, _WINDOW)):
                    bar.total = bar.n + len(window)
                    bar.refresh()
                    yield from self._generate(window, decoder, bar)

        return in_windows()

    def _generate(
        self, window: list[tuple[str, int]], decoder: Decoder, bar: tqdm
    ) -> Iterator[Generation]:
        tokenizer, options = self._spec.tokenizer, decoder.options
        texts, samples = zip(*window, strict=True)
        encoded = self._spec.encode_sources(texts)
        jobs = map(_job, (each.ids for each in encoded), samples, itertools.repeat(options.seed))
        finishing, ready = decoder.decode(list(jobs)), dict[int, list[Output]]()
        for index, (source, sample) in enumerate(window):
            while index not in ready:
                ready.update([next(finishing)])
                bar.update()
            for rank, output in enumerate(ready.pop(index)):
                ids = output.token_ids
                yield Generation(
                    source=source,
                    text=self._spec.decode(ids, source, options.typed or {}),
                    token_ids=ids,
                    order=output.order,
                    truncated=encoded[index].was_cut,
                    tokens=tokenizer.labels(ids),
                    log_probs=output.log_probs,
                    sample=sample + rank,  # A call has samples or beams, and never both.
                    score=output.score,
                )


def _job(source_ids: list[int], sample: int, seed: int) -> Job:
    """Seeded by the source itself and not its place, so a sample does not depend on the batch."""
    digest = hashlib.sha256(np.array([seed, sample, *source_ids], "<i8").tobytes()).digest()
    return Job(source_ids, np.frombuffer(digest[:8], "<i4").tolist())


def _checked(what: str, texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, str):
        raise UserError(f"{what.lower()}s must be a list of texts. Write [text] for a single one.")

    def check(number: int, text: object) -> str:
        if not isinstance(text, str):
            raise UserError(f"{what} {number} must be text, not {type(text).__name__}.")
        return checked_text(text, f"{what} {number}")

    return map(check, itertools.count(1), texts)
