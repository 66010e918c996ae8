"""A strategy says which placeholders a step uncovers (section 3.2 of the paper).

A strategy sees one example: `log_probs` [T, V], each slot's distribution, and `covered` [T], true
on the live placeholders. It returns a mask [T] of the slots to uncover. Ties go to the leftmost
slot, as `argmax` has it. In the block layout these are the k slots of the current block.

A user's own may also take the step's number, and may have a method `cover` that takes tokens back.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.errors import UserError, first_line, suggest
from bison_jax.runtime.imports import import_function

# Maps `log_probs`, `covered` and perhaps the step to the slots to uncover.
Choose = Callable[..., Bool[Array, "T"]]
# Maps the tokens' log-probabilities, `written` and the step to the slots to cover again.
Cover = Callable[[Float[Array, "T"], Bool[Array, "T"], Array], Bool[Array, "T"]]
StrategyLike = str | Choose  # a name, "module:function" or a function


def every_slot(log_probs: Array, covered: Array) -> Array:
    return covered


def highest_probability(log_probs: Array, covered: Array) -> Array:
    return _best_slot(log_probs.max(axis=-1), covered)


def lowest_entropy(log_probs: Array, covered: Array) -> Array:
    negative_entropies = (jnp.exp(log_probs) * log_probs).sum(axis=-1)
    return _best_slot(negative_entropies, covered)


def margin(log_probs: Array, covered: Array) -> Array:
    """Chooses the slot whose best token leads the second by most (Kim et al., 2025)."""
    is_best = jnp.arange(log_probs.shape[-1]) == log_probs.argmax(axis=-1, keepdims=True)
    second = jnp.where(is_best, -jnp.inf, log_probs).max(axis=-1)
    return _best_slot(jnp.exp(log_probs.max(axis=-1)) - jnp.exp(second), covered)


def _best_slot(scores: Array, covered: Array) -> Array:
    """Marks the one covered slot that has the highest score."""
    return jnp.arange(len(covered)) == jnp.where(covered, scores, -jnp.inf).argmax()


@dataclass(frozen=True)
class Confidence:
    """This uncovers every slot whose best token has a probability above the threshold.

    If there is none, it uncovers the surest. It is not in the paper.
    """

    threshold: float = 0.999  # The doubts of all slots add up, and one error spoils the rest.

    def __call__(self, log_probs: Array, covered: Array) -> Array:
        is_sure = log_probs.max(axis=-1) > math.log(self.threshold)
        return is_sure | highest_probability(log_probs, covered)


def leftmost(covered: Array) -> Array:
    """Returns the index of the first covered slot."""
    return covered.argmax()


def rightmost(covered: Array) -> Array:
    """Returns the index of the last covered slot."""
    return len(covered) - 1 - covered[::-1].argmax()


@dataclass(frozen=True)
class Strategy:
    """This holds a strategy's function, and says what that must be shown."""

    choose: Choose = every_slot
    # Names the one slot to look at before the encoder runs, so that only it needs the head.
    only_slot: Callable[[Array], Array] | None = None
    look_ahead: bool = True  # False makes the slots after `only_slot` invisible.
    # A user's function may index by token id. Ours get only the tokens that can be written.
    needs_all_tokens: bool = False

    def slots_to_uncover(
        self, log_probs: Float[Array, "T V"], covered: Array, step: Array
    ) -> Array:
        """Calls the function, and gives it the step only if it cannot do without a third argument.

        A third parameter that has a default is the function's own, and not the step.
        """
        try:
            inspect.signature(self._function).bind(log_probs, covered)
        except TypeError:
            return self._function(log_probs, covered, step)
        return self._function(log_probs, covered)

    @property
    def cover(self) -> Cover | None:
        """Returns the method that takes tokens back, if the strategy has one."""
        cover = getattr(self._function, "cover", None)
        return cover if callable(cover) else None

    @property
    def _function(self) -> Choose:
        return self.choose.choose if isinstance(self.choose, _Snapshot) else self.choose


STRATEGIES = {
    "one_step_greedy": Strategy(every_slot),
    "left_to_right": Strategy(only_slot=leftmost),
    "highest_probability": Strategy(highest_probability),
    "lowest_entropy": Strategy(lowest_entropy),
    "no_look_ahead": Strategy(only_slot=leftmost, look_ahead=False),
    "right_to_left": Strategy(only_slot=rightmost),
    "margin": Strategy(margin),
    "confidence": Strategy(Confidence()),
}


def resolve(strategy: StrategyLike) -> Strategy:
    """Returns the strategy for a name, for `module:function`, or for the function itself."""
    if callable(strategy):
        return _custom_strategy(strategy)
    if strategy in STRATEGIES:
        return STRATEGIES[strategy]
    if str(strategy).startswith("confidence@"):
        return Strategy(Confidence(_parse_threshold(strategy)))
    if ":" in str(strategy):
        return _custom_strategy(import_function(strategy, "the strategy"))
    raise UserError(
        f"Unknown strategy {strategy!r}. {suggest(str(strategy), STRATEGIES)} "
        "Your own goes by module:function."
    )


def _parse_threshold(strategy: str) -> float:
    _, _, number = strategy.partition("@")
    with contextlib.suppress(ValueError):
        threshold = float(number)
        if 0 < threshold <= 1:
            return threshold
    raise UserError(f"{strategy} needs a threshold above 0 and up to 1, as in confidence@0.7.")


def _custom_strategy(choose: Choose) -> Strategy:
    # Compiled programs are looked up by their strategy, so it must have a hash.
    try:
        hash(choose)
    except TypeError:
        choose = _Snapshot(copy.deepcopy(choose))
    return Strategy(choose, needs_all_tokens=True)


@dataclass(frozen=True)
class _Snapshot:
    """This holds a copy of a mutable strategy. An equal one finds the program compiled for it."""

    choose: Choose

    def __call__(self, *arguments: Array) -> Array:
        return self.choose(*arguments)

    def __hash__(self) -> int:
        return hash(type(self.choose))

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Snapshot) and bool(self.choose == other.choose)
        except ValueError:  # Fields that are arrays do not compare.
            return self is other


def check(strategy: Strategy, slot_count: int, vocab_size: int) -> None:
    """Traces a user's own strategy once, so that a faulty one is reported before any long work."""
    if not strategy.needs_all_tokens:
        return
    name = getattr(strategy.choose, "__name__", repr(strategy.choose))
    _check_function(
        strategy.slots_to_uncover,
        name,
        arguments="log_probs [T, V] and covered [T]",
        log_probs_shape=(slot_count, vocab_size),
    )
    if strategy.cover:
        _check_function(
            strategy.cover,
            f"{name}.cover",
            arguments="log_probs [T], written [T], step",
            log_probs_shape=(slot_count,),
        )


def _check_function(
    function: Choose, name: str, arguments: str, log_probs_shape: tuple[int, ...]
) -> None:
    slot_count = log_probs_shape[0]
    contract = f"It must map {arguments} to T = {slot_count} booleans"
    log_probs = jax.ShapeDtypeStruct(log_probs_shape, jnp.float32)
    try:
        result = jax.eval_shape(function, log_probs, np.ones(slot_count, bool), np.int32(0))
    except Exception as error:
        raise UserError(
            f"The strategy {name} failed: {first_line(error)}. {contract} with jax.numpy."
        ) from error
    if getattr(result, "shape", None) != (slot_count,) or result.dtype != jnp.bool_:
        raise UserError(f"The strategy {name} returned {result}. {contract}.")
