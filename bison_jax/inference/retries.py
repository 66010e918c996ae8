"""An output that went wrong gets a second try. There are three kinds:

1. One that ran out of slots is written again with more.
2. One that loops is written again with a ban on repeats.
3. Where a model spells JSON out, one that is no JSON gives way to the best beams that are.
   A model that writes records needs no such try.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bison_jax.codec import Codec
from bison_jax.data.batches import TokenIds
from bison_jax.inference.decoder import Decoder, JobChunk, OnDone, RunRound
from bison_jax.inference.jobs import Job, Output
from bison_jax.inference.planning import SLOTS_FOR_A_LONG_OUTPUT
from bison_jax.text.codes import token_of

_LOOP_TAIL_TOKENS = 8
_BANNED_NGRAM = 4
_BEAMS_FOR_JSON = 4


def decode(
    codec: Codec, decoder: Decoder, jobs: Sequence[Job], on_done: OnDone | None = None
) -> Iterator[list[Output]]:
    """Yields each job's outputs, the best first, as soon as its round has had its second tries."""
    request = decoder.request
    has_choice = request.controls.is_sampling or request.has_templates
    allows_beams = request.writes_from_left and not has_choice
    run_round: RunRound = _run_to_the_end
    if codec.statistics.json_keys is not None and allows_beams:
        run_round = functools.partial(_run_to_valid_json, codec)
    for hypotheses in decoder.in_rounds(jobs, run_round, on_done):
        yield hypotheses[: request.controls.best]


def _run_to_the_end(decoder: Decoder, chunks: list[JobChunk]) -> list[list[Output]]:
    """Runs a round, and tries again those of its jobs that ran out of slots or loop."""
    outputs = decoder.run_chunks(chunks)
    jobs = [job for chunk in chunks for job in chunk.jobs]
    slot_count = decoder.plan.slot_count
    has_all_slots = slot_count >= decoder.request.max_length
    # Thousands of slots more would only prolong a loop.
    has_many_slots = has_all_slots or slot_count >= SLOTS_FOR_A_LONG_OUTPUT
    looks_for_loops = decoder.request.retries_loops and has_many_slots

    looping = []
    out_of_slots = []
    for index, hypotheses in enumerate(outputs):
        if looks_for_loops and _loops(hypotheses[0], jobs[index].source):
            looping.append(index)
        elif not has_all_slots and not all(output.finished for output in hypotheses):
            out_of_slots.append(index)

    if out_of_slots:
        for index, hypotheses in _again(_with_more_slots(decoder), jobs, out_of_slots):
            outputs[index] = hypotheses
    if looping:
        for index, hypotheses in _again(_without_repeats(decoder), jobs, looping):
            if hypotheses[0].finished:
                outputs[index] = hypotheses
    return outputs


def _again(
    decoder: Decoder, jobs: list[Job], indices: list[int]
) -> Iterator[tuple[int, list[Output]]]:
    """Decodes some of a round's jobs again. The journal records them as part of that round."""
    decoder = replace(decoder, journal=None).with_plan(prefers_few_programs=True)
    outputs = decoder.in_rounds([jobs[index] for index in indices], _run_to_the_end)
    return zip(indices, outputs, strict=True)


def _with_more_slots(decoder: Decoder) -> Decoder:
    """Returns a decoder whose program can also ban repeats, since a long output is often a loop.

    Compiling a program takes far longer than these few outputs do.
    """
    request = decoder.request
    if request.retries_loops:
        request = request.with_rules(no_repeat_ngram=_BANNED_NGRAM, bans_repeats=False)
    return decoder.with_request(request).with_room(decoder.plan.slot_count + 1)


def _without_repeats(decoder: Decoder) -> Decoder:
    """Returns a decoder that bans repeats, and gives no output more slots than it had."""
    request = decoder.request.with_rules(no_repeat_ngram=_BANNED_NGRAM, bans_repeats=True)
    request = request.with_slots(decoder.plan.slot_count)
    return decoder.with_request(replace(request, retries_loops=False))


def _loops(output: Output, source: TokenIds) -> bool:
    """Tells whether an output has no end, and repeats its last tokens more than its source does."""
    if output.finished:
        return False
    tail = [token_of(code) for code in output.token_ids[-_LOOP_TAIL_TOKENS:]]

    def count_tails(codes: TokenIds) -> int:
        tokens = [token_of(code) for code in codes]
        starts = range(len(tokens))
        return sum(tokens[start : start + _LOOP_TAIL_TOKENS] == tail for start in starts)

    return count_tails(output.token_ids) > max(count_tails(source), 1)


def _run_to_valid_json(
    codec: Codec, decoder: Decoder, chunks: list[JobChunk]
) -> list[list[Output]]:
    """Runs a round, and replaces each best output that is no valid JSON by beams that are."""
    outputs = _run_to_the_end(decoder, chunks)
    jobs = [job for chunk in chunks for job in chunk.jobs]

    def is_invalid(output: Output) -> bool:
        return bool(codec.output_fault(codec.decode(output.token_ids, "")))

    invalid = []
    for index, (best, *_) in enumerate(outputs):
        if best.finished and is_invalid(best):
            invalid.append(index)

    controls = decoder.request.controls
    beams = max(controls.beams, _BEAMS_FOR_JSON)
    request = replace(decoder.request, controls=replace(controls, beams=beams, best=beams))
    for index, hypotheses in _again(decoder.with_request(request), jobs, invalid):
        valid = [output for output in hypotheses if not is_invalid(output)]
        if valid:
            outputs[index] = valid
    if controls.best == 1:
        return outputs
    # An output that will fail ranks behind all that will not.
    return [sorted(hypotheses, key=is_invalid) for hypotheses in outputs]
