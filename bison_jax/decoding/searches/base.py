"""What a search has to supply. It is written for one example, and the scheduler runs many.

A search is a `flax.struct` of its own options. A field with `pytree_node=False` shapes the
program, so another value compiles again. The others are data.
"""

import abc
from typing import Any, Generic, Self, TypeVar

from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.controls import Controls
from bison_jax.method.passes import Prediction, Query

Progress = TypeVar("Progress")  # of one example: any tree of arrays


class Search(abc.ABC, Generic[Progress]):
    @classmethod
    def of(cls, plain: Any, controls: Controls, guide: Array | None) -> Self | None:
        """In place of the call's `Uncover`, if its controls ask for that.

        `guide` is the table for guesses, where the model and the call allow drafts.
        """
        return None

    @abc.abstractmethod
    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Progress: ...

    @abc.abstractmethod
    def query(self, state: Progress) -> Query:
        """Without the axis B. A search with several hypotheses has one for those in its place."""

    @abc.abstractmethod
    def step(self, state: Progress, prediction: Prediction, key: Array) -> Progress:
        """The prediction's logits have the query's axes, and the rest of it has no axis B."""

    @abc.abstractmethod
    def done(self, state: Progress) -> Array: ...

    @abc.abstractmethod
    def output(self, state: Progress) -> Canvas: ...

    def parents(self, state: Progress) -> Int[Array, "hypotheses"] | None:
        """For each of several hypotheses, the one that it went on from in the last step."""
        return None
