"""What a copied [UNK] stands for: the characters at that place of the source."""

from collections.abc import Sequence


def sources_of(
    output_ids: Sequence[int], source_ids: Sequence[int], unknown: int
) -> dict[int, int]:
    """For each unknown token of the output, by its place, the place of one in the source.

    That is the one with the most equal neighbours; of equals, the first that is least used.
    """
    uses = {place: 0 for place, token in enumerate(source_ids) if token == unknown}

    def agreement(own: int, place: int) -> int:
        pairs = ((own + step, place + step) for step in (-2, -1, 1, 2))
        return sum(
            0 <= i < len(output_ids) and 0 <= j < len(source_ids) and output_ids[i] == source_ids[j]
            for i, j in pairs
        )

    found = {}
    for own, token in enumerate(output_ids):
        if token == unknown and uses:
            found[own] = max(uses, key=lambda place: (agreement(own, place), -uses[place]))
            uses[found[own]] += 1
    return found
