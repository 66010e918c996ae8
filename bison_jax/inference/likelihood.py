"""How probable a model finds given targets: the steps of generation, with their tokens forced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.batching import Decoder, Job
from bison_jax.inference.demand import demand_for
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.text.tokenizer import Encoded

if TYPE_CHECKING:
    from bison_jax.inference.model import Model


@dataclass(frozen=True)
class Likelihood:
    source: str
    target: str
    score: float  # the sum of the log-probabilities, with the closing token's
    tokens: list[str]  # without the closing one, as in a `Generation`
    log_probs: list[float]  # -inf for a token that the model cannot write
    truncated: bool  # the source was cut


def decoder(model: "Model", rows: int | None = None) -> Decoder:
    """With `rows`, each device always has so many at work, so there is one program for a width."""
    demand = replace(demand_for(model, "left_to_right"), is_forced=True)
    return Decoder(model.plan(demand, rows), model.params)


def of_pairs(
    model: "Model",
    sources: Sequence[str],
    targets: Sequence[str],
    rows: int | None = None,
    cut: bool | None = None,
) -> list[Likelihood]:
    codec, slot_count, jobs = model.codec, model.settings.max_target_length, []
    encoded, target_ids = list[Encoded](), codec.encode_targets(sources, targets)
    for index, text in enumerate(sources):
        if (document := documents.read(codec, text, cut=cut, is_whole=True)).error:
            raise documents.refusal(document, index)
        encoded += document.read
    for number, (source, ids) in enumerate(zip(encoded, target_ids, strict=True), 1):
        if (length := len(codec.shown_tokens(ids))) > slot_count:
            raise UserError(
                f"Target {number} has {length} tokens, and this model writes at most "
                f"{slot_count}. Shorten it."
            )
        jobs.append(Job(source.ids, template=[*ids, codec.special.sep][:slot_count]))
    found = []
    for i, (output,) in enumerate(decoder(model, rows).decode(jobs)):
        output = output.spelled_as(codec.shown_tokens(output.token_ids))
        score, *log_probs = (
            x if x > IMPOSSIBLE / 2 else -math.inf for x in (output.score, *output.log_probs)
        )
        tokens = codec.tokenizer.labels(output.token_ids)
        found.append(
            Likelihood(sources[i], targets[i], score, tokens, log_probs, encoded[i].was_cut)
        )
    return found
