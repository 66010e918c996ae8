"""This is the base class of the searches.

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

SearchState = TypeVar("SearchState")  # of one example: any tree of arrays


class Search(abc.ABC, Generic[SearchState]):
    """A search is written for one example. The scheduler runs many at once.

    For each of them it does this:

        state = search.init(source, template)
        while not search.done(state):
            prediction = model(search.query(state))
            state = search.step(state, prediction, key)
        return search.output(state)
    """

    @classmethod
    def for_call(cls, uncover: Any, controls: Controls, guide: Array | None) -> Self | None:
        """Returns a search to take the place of the call's `Uncover`, if its controls ask for one.

        `guide` is the table for guesses, where the model and the call allow drafts.
        """
        return None

    @abc.abstractmethod
    def init(self, source: Padded[Array], template: Padded[Array] | None) -> SearchState: ...

    @abc.abstractmethod
    def query(self, state: SearchState) -> Query:
        """Returns what to ask the model next, without the axis B.

        A search with several hypotheses has an axis for those in its place.
        """

    @abc.abstractmethod
    def step(self, state: SearchState, prediction: Prediction, key: Array) -> SearchState:
        """Returns the state after the model's answer.

        The prediction's logits, forms and penalties have the query's axes. The rest has no axis B.
        """

    @abc.abstractmethod
    def done(self, state: SearchState) -> Array: ...

    @abc.abstractmethod
    def output(self, state: SearchState) -> Canvas: ...

    def parents(self, state: SearchState) -> Int[Array, "hypotheses"] | None:
        """Returns the hypothesis that each went on from in the last step, if there are several."""
        return None
