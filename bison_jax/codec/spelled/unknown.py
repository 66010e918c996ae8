"""An unknown token that a model copied stands for the characters at its place in the source."""

from collections.abc import Sequence

_NEIGHBOURS = (-2, -1, 1, 2)  # as offsets from a token


def trace_to_source(
    output_ids: Sequence[int], source_ids: Sequence[int], unknown: int
) -> dict[int, int]:
    """Maps the index of each unknown token in the output to the index of one in the source.

    That is the one with the most equal neighbours. Among equals, it is the first of those that
    have been chosen least often.
    """
    times_chosen = {index: 0 for index, token in enumerate(source_ids) if token == unknown}
    if not times_chosen:
        return {}

    origins = {}
    for output_index, token in enumerate(output_ids):
        if token != unknown:
            continue
        # The best candidate sorts first.
        candidates = []
        for source_index, times in times_chosen.items():
            agreement = _equal_neighbours(output_ids, output_index, source_ids, source_index)
            candidates.append((-agreement, times, source_index))
        _, _, origin = min(candidates)
        origins[output_index] = origin
        times_chosen[origin] += 1
    return origins


def _equal_neighbours(
    output_ids: Sequence[int], output_index: int, source_ids: Sequence[int], source_index: int
) -> int:
    count = 0
    for offset in _NEIGHBOURS:
        i = output_index + offset
        j = source_index + offset
        if 0 <= i < len(output_ids) and 0 <= j < len(source_ids) and output_ids[i] == source_ids[j]:
            count += 1
    return count
