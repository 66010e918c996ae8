"""A trained model: texts in, generations out."""

import functools
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding.options import Options
from bison_jax.decoding.strategies import Given
from bison_jax.errors import UserError
from bison_jax.inference import deciding, probing
from bison_jax.inference.batching import Decoder, Job, Output
from bison_jax.inference.generation import Generation, Generations
from bison_jax.inference.journal import Journal
from bison_jax.inference.likelihood import Likelihood, of_pairs
from bison_jax.inference.request import make_options, read_template, unhonoured
from bison_jax.inference.spec import ModelSpec
from bison_jax.models.layers import Params
from bison_jax.runtime import log
from bison_jax.text.template import Template, for_each_source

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
        top_k, top_p, samples, seed, min_length, max_length, no_repeat_ngram, beams, best,
        length_penalty, drafts and template (docs/generation.md).
        """
        controls |= {"strategy": strategy, "batch_size": batch_size, "progress": progress}
        return Generations(self.stream(sources, **controls))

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
        decoder, texts = self._decoder(strategy, batch_size, controls), _checked("Source", sources)
        pairs = self._requests(texts, decoder.options, least=controls.get("min_length", 0))
        requests = ((*pair, sample) for pair in pairs for sample in range(decoder.options.samples))

        def in_windows() -> Iterator[Generation]:
            bar = log.progress(desc="generate", unit=" examples", leave=False, disable=not progress)
            with bar:
                while window := list(itertools.islice(requests, _WINDOW)):
                    bar.total = bar.n + len(window)
                    bar.refresh()
                    yield from self._generate(window, decoder, bar)

        return in_windows()

    def score(self, sources: Iterable[str], targets: Iterable[str]) -> list[Likelihood]:
        """How probable each target is after its source, token by token from left to right."""
        sources, targets = list(_checked("Source", sources)), list(_checked("Target", targets))
        if len(sources) != len(targets):
            raise UserError(
                f"There are {len(sources)} sources and {len(targets)} targets. Give one for each."
            )
        return of_pairs(self._spec, self._params, sources, targets) if sources else []

    def logits(
        self, sources: Iterable[str], slots: Iterable[Iterable[int | None]]
    ) -> list[np.ndarray]:
        """For each source, the logits [slots, vocabulary] of a partly covered output.

        An output is a list of token ids, with None for a placeholder. More placeholders follow it.
        """
        sources, slots = list(_checked("Source", sources)), list(slots)
        if len(sources) != len(slots):
            raise UserError(
                f"There are {len(sources)} sources and {len(slots)} lists of slots. "
                "Give one for each."
            )
        return list(
            map(functools.partial(probing.logits, self._spec, self._params), sources, slots)
        )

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
        deciding.warm_up(self._spec, self._params)

    def analyze(self, sources: Iterable[str], layer: int | None = None) -> "Analysis":
        """Generates left to right, and measures where `layer` looks: the last, or one from 1 up."""
        from bison_jax.inference.analysis.analysis import Analysis  # Matplotlib takes a second.

        return Analysis(self._spec, self._params, self.generate, sources, layer)

    def _decoder(self, strategy: Given | None, batch_size: int | None, controls: dict) -> Decoder:
        options = make_options(self._spec, strategy, batch_size, **controls)
        self._warn(unhonoured(self._spec, options))
        limit = self._spec.settings.max_source_length
        return Decoder(self._spec.network, self._params, options, limit, self._journal)

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in sorted(set(warnings) - self._warned):
            self._warned.add(warning)
            _log.warning("%s", warning)

    def _requests(
        self, texts: Iterator[str], options: Options, least: int
    ) -> Iterator[tuple[str, Template]]:
        def read(given: object) -> Template:
            found = read_template(self._spec, given, least=least, most=options.length)
            self._warn(unhonoured(self._spec, options, found.ids))
            return found

        def paired(text: str | None, given: object) -> tuple[str, Template]:
            if text is None or given is None:
                raise UserError("Give one template for all sources, or exactly one for each.")
            return text, read(given)

        if not options.has_templates:
            return zip(texts, itertools.repeat(Template([], {})))
        templates, is_shared = for_each_source(options.template)
        if is_shared:
            return zip(texts, itertools.repeat(read(next(templates))))
        return itertools.starmap(paired, itertools.zip_longest(texts, templates))

    def _generate(
        self, window: list[tuple[str, Template, int]], decoder: Decoder, bar: tqdm
    ) -> Iterator[Generation]:
        encoded = self._spec.encode_sources([source for source, _, _ in window])
        jobs = [
            Job(each.ids, _seed(each.ids, sample, decoder.options.seed), template.ids)
            for each, (_, template, sample) in zip(encoded, window, strict=True)
        ]
        decided = deciding.decide(self._spec, self._params, jobs, decoder.options)
        to_write = [index for index, decision in enumerate(decided) if decision.answer is None]
        finishing, ready = decoder.decode([jobs[i] for i in to_write]), dict[int, list[Output]]()
        bar.update(len(jobs) - len(to_write))
        for index, (source, template, sample) in enumerate(window):
            answer = decided[index].answer
            while answer is None and index not in ready:
                number, outputs = next(finishing)
                ready[to_write[number]] = outputs
                bar.update()
            for rank, output in enumerate(decided[index].outputs(ready.pop(index, []))):
                ids = output.token_ids
                yield Generation(
                    source=source,
                    text=answer or self._spec.decode(ids, source, template.typed),
                    token_ids=ids,
                    order=output.order,
                    truncated=encoded[index].was_cut,
                    tokens=self._spec.tokenizer.labels(ids),
                    log_probs=output.log_probs,
                    sample=sample + rank,  # A call has samples or beams, and never both.
                    score=output.score,
                )


def _seed(source_ids: list[int], sample: int, seed: int) -> list[int]:
    """By the source itself and not its place, so a sample does not depend on the batch."""
    digest = hashlib.sha256(np.array([seed, sample, *source_ids], "<i8").tobytes()).digest()
    return np.frombuffer(digest[:8], "<i4").tolist()


def _checked(what: str, texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, str):
        raise UserError(f"{what.lower()}s must be a list of texts. Write [text] for a single one.")

    def check(number: int, text: object) -> str:
        if not isinstance(text, str):
            raise UserError(f"{what} {number} must be text, not {type(text).__name__}.")
        return checked_text(text, f"{what} {number}")

    return map(check, itertools.count(1), texts)
