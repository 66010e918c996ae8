"""A target's likelihood is found by the steps of generation, with its tokens forced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bison_jax.codec import Codec
from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Job
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.text.tokenizer import Encoded


@dataclass(frozen=True)
class Likelihood:
    source: str
    target: str
    score: float  # the sum of the log-probabilities, with the closing token's
    tokens: list[str]  # without the closing one, as in a `Generation`
    log_probs: list[float]  # -inf for a token that the model cannot write
    truncated: bool  # the source was cut


def likelihoods(
    codec: Codec,
    decoder: Decoder,  # for left_to_right
    sources: Sequence[str],
    targets: Sequence[str],
    cut: bool | None,
) -> list[Likelihood]:
    """Returns how probable each target is after its source."""
    encoded = _encode_whole(codec, sources, cut)
    templates = _as_templates(codec, sources, targets)
    jobs = [Job(source.ids, template=ids) for source, ids in zip(encoded, templates, strict=True)]
    forcing = decoder.with_request(replace(decoder.request, is_forced=True))

    results = []
    for index, (output,) in enumerate(forcing.decode(jobs)):
        shown = output.spelled_as(codec.shown_tokens(output.token_ids))
        likelihood = Likelihood(
            source=sources[index],
            target=targets[index],
            score=_or_minus_infinity(shown.score),
            tokens=codec.tokenizer.labels(shown.token_ids),
            log_probs=[_or_minus_infinity(log_prob) for log_prob in shown.log_probs],
            truncated=encoded[index].was_cut,
        )
        results.append(likelihood)
    return results


def _encode_whole(codec: Codec, sources: Sequence[str], cut: bool | None) -> list[Encoded]:
    encoded: list[Encoded] = []
    for index, source in enumerate(sources):
        document = documents.read(codec, source, cut=cut, is_whole=True)
        if document.error:
            raise documents.refusal(document, index)
        encoded += document.read
    return encoded


def _as_templates(codec: Codec, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
    """Returns the tokens to force for each target, with the closing one if there is room."""
    slot_count = codec.settings.max_target_length
    templates = []
    for number, ids in enumerate(codec.encode_targets(sources, targets), 1):
        length = len(codec.shown_tokens(ids))
        if length > slot_count:
            raise UserError(
                f"Target {number} has {length} tokens, and this model writes at most "
                f"{slot_count}. Shorten it."
            )
        templates.append([*ids, codec.special.sep][:slot_count])
    return templates


def _or_minus_infinity(log_prob: float) -> float:
    """Turns the finite number that stands for an impossible token in the network into -inf."""
    return log_prob if log_prob > IMPOSSIBLE / 2 else -math.inf
