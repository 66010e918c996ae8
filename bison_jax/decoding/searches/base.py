"""What a search has to supply. It is written for one example, and the scheduler runs many."""

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.method.sequence import Query
from bison_jax.runtime.shapes import Int

State = TypeVar("State")  # any tree of arrays


@dataclass(frozen=True)
class Search(abc.ABC, Generic[State]):
    options: Options
    block_size: int  # One block is finished before the next. In the paper it has all T slots.

    @staticmethod
    def suits(options: Options) -> bool:
        return True

    @abc.abstractmethod
    def init(self, source: Padded[Array], template: Padded[Array] | None) -> State: ...

    @abc.abstractmethod
    def query(self, state: State) -> Query:
        """Without the axis B. A search with several hypotheses has one for those in its place."""

    @abc.abstractmethod
    def step(self, state: State, logits: Array, tokens: Int[Array, "C"], key: Array) -> State:
        """`logits` [..., K, C] answer the query, with one for each of `tokens`."""

    @abc.abstractmethod
    def done(self, state: State) -> Array: ...

    @abc.abstractmethod
    def output(self, state: State) -> Draft: ...

    def parents(self, state: State) -> Int[Array, "hypotheses"] | None:
        """For each of several hypotheses, the one that it went on from in the last step."""
        return None
