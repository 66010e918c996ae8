"""A job is one source that the decoder is to write for, and an output is what it wrote."""

from typing import NamedTuple

from bison_jax.data.batches import TokenIds


class Job(NamedTuple):
    source: TokenIds
    seed: TokenIds = ()  # two 32-bit words, from which the key for sampling is made
    template: TokenIds = ()


class Output(NamedTuple):
    token_ids: list[int]  # without the closing token
    order: list[int]  # the step at which each token was uncovered
    log_probs: list[float]
    steps: int
    score: float  # the sum of the log-probabilities, with the closing token's
    finished: bool  # false if it reached a limit before the model ended it
    is_unfamiliar: bool = False  # true if its source is unlike the training sources

    @property
    def closed_log_probs(self) -> list[float]:
        """Returns the log-probabilities with the closing token's, which is 0 if there is none."""
        return [*self.log_probs, self.score - sum(self.log_probs)]

    def first(self, count: int) -> "Output":
        """Returns the first `count` tokens, as an unfinished output."""
        start = self.spelled_as(self.token_ids[:count])
        return start._replace(score=sum(start.log_probs), finished=False)

    def spelled_as(self, token_ids: list[int]) -> "Output":
        """Returns the output with other tokens, and with a step and a probability for each.

        A fixed answer is chosen in one step, but may be shown as several tokens. The first of them
        then carries the whole probability.
        """
        count = len(token_ids)
        order = self.order + [0] * count
        log_probs = self.log_probs + [0.0] * count
        return self._replace(token_ids=token_ids, order=order[:count], log_probs=log_probs[:count])
