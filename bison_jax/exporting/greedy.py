"""Builds the exported graph, which takes one source's codes and gives those of its greedy output.

The axes: S source tokens, E entries of the cache (the source's, and one for each slot so far),
C columns of logits, and T slots that were written.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from bison_jax.data.batches import Padded
from bison_jax.decoding.rules import Rules
from bison_jax.exporting.graph import INSIDE_LOOP, OUTSIDE_LOOP, Graph, TypedTensor, typed
from bison_jax.exporting.translation import translate
from bison_jax.exporting.views import Size, TensorView, Viewer, long_axes, view_of
from bison_jax.inference.model import Model
from bison_jax.method.bison import Bison
from bison_jax.method.heads.base import SourceFeatures
from bison_jax.method.hints import tracks
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.models.layers import Cache, Params
from bison_jax.text.codes import code_of

_NO_COLUMN = -1


class GreedyState(NamedTuple):
    """This is what the loop carries from one slot to the next."""

    cache: Cache  # with E entries
    next_tracks: Tracks  # [1, 1], of the next slot
    # These two serve the ban on repeated n-grams.
    columns: Int[Array, "E"]  # of each entry's token among the logits; the source's have none
    match_lengths: Int[Array, "E"]  # how many of the last tokens equal those before each entry


def as_onnx(model: Model, is_int8: bool) -> onnx.ModelProto:
    """Returns a graph that reads the source once, and then loops over `_step`."""
    assert isinstance(model.network, Bison)
    network = model.network.with_config(dtype="float32", fused_attention=None)
    rules = Rules(model.codec.special, model.codec.banned)
    graph = Graph(is_int8)
    viewer = Viewer(graph)
    width, entries = jax.export.symbolic_shape("S, E", constraints=["S >= 3", "E >= 3"])

    # 1. Declare the graph's inputs.
    source = _new_input(graph, OUTSIDE_LOOP, (width,), np.int32, "source")
    max_slots = _new_input(graph, OUTSIDE_LOOP, (), np.int32, "most")
    no_repeat_ngram = _new_input(graph, OUTSIDE_LOOP, (), np.int32, "no_repeat_ngram")
    viewer.symbols["S"] = graph.op("Shape", source.tensor)

    # 2. Read the source.
    weights = jax.tree.map(viewer.constant, jax.device_get(model.params))
    start = functools.partial(_start, network)
    source_features, source_mean, first_state = translate(viewer, start, weights, source)

    # 3. Translate one step, as the body of the loop.
    slot = _new_input(graph, INSIDE_LOOP, (), np.int32)
    goes_on = _new_input(graph, INSIDE_LOOP, (), np.bool_)
    state = _state_inputs(graph, first_state, width, entries)
    viewer.symbols["E"] = graph.op("Shape", state.columns.tensor)
    step = functools.partial(_step, network, rules)
    results = translate(
        viewer, step, weights, source, no_repeat_ngram, source_features, slot, state
    )

    # 4. Loop. Its last two outputs hold the code and the log-probability of every step.
    first_tensors = [packed.tensor for packed in _pack_all(viewer, first_state)]
    *_, codes, log_probs = graph.loop(
        operands=[max_slots.tensor, True, *first_tensors],
        body_inputs=_pack_all(viewer, slot, goes_on, state),
        body_outputs=_pack_all(viewer, results),
    )
    inputs = _pack_all(viewer, source, max_slots, no_repeat_ngram)
    outputs = {"codes": typed(codes, int, ["T"]), "log_probs": typed(log_probs, float, ["T"])}
    if model.confidence.familiarity:
        outputs["source_mean"] = viewer.packed(source_mean)
    return graph.model(inputs, outputs)


def _new_input(
    graph: Graph, depth: int, shape: tuple[Size, ...], dtype: DTypeLike, name: str | None = None
) -> TensorView:
    like = jax.ShapeDtypeStruct(shape, dtype)
    return view_of(graph.input(depth, name), long_axes(shape), like)


def _state_inputs(graph: Graph, first_state: GreedyState, width: Size, entries: Size) -> Any:
    """Returns a `GreedyState` of views, which are inputs of the loop's body.

    They have the first state's shapes, but for E in the place of S in the arrays that grow.
    """

    def fixed_input(view: TensorView) -> TensorView:
        return _new_input(graph, INSIDE_LOOP, view.shape, view.dtype)

    def growing_input(view: TensorView) -> TensorView:
        shape = tuple(entries if size == width else size for size in view.shape)
        return _new_input(graph, INSIDE_LOOP, shape, view.dtype)

    return GreedyState(
        cache=jax.tree.map(growing_input, first_state.cache),
        next_tracks=jax.tree.map(fixed_input, first_state.next_tracks),
        columns=jax.tree.map(growing_input, first_state.columns),
        match_lengths=jax.tree.map(growing_input, first_state.match_lengths),
    )


def _pack_all(viewer: Viewer, *trees: Any) -> list[TypedTensor]:
    return [viewer.packed(view) for view in jax.tree.leaves(trees)]


# What follows is JAX, and is translated.


def _start(
    network: Bison, params: Params, source: Int[Array, "S"]
) -> tuple[SourceFeatures, Array | None, GreedyState]:
    """Returns what the heads keep of the source, its mean state, and the loop's first state."""
    cache = network.prefill(params, _as_batch(source))
    state = GreedyState(
        cache=cache.layers,
        next_tracks=cache.tracks,
        columns=jnp.full_like(source, _NO_COLUMN),
        match_lengths=jnp.zeros_like(source),
    )
    return cache.source_features, cache.source_mean, state


def _step(
    network: Bison,
    rules: Rules,
    params: Params,
    source: Int[Array, "S"],
    no_repeat_ngram: Int[Array, ""],
    source_features: SourceFeatures,
    slot: Int[Array, ""],
    state: GreedyState,
) -> tuple[Array, GreedyState, Array, Array]:
    """Returns whether to go on, the next state, the slot's code, and its log-probability."""
    # 1. Choose the token.
    sources = _as_batch(source)
    prediction, cache = network.next_slot(
        params, sources, source_features, state.cache, state.next_tracks, slot
    )
    tokens = prediction.tokens[0]
    log_probs = rules.log_probs(prediction._replace(tokens=tokens))[0, 0]
    column = _without_repeats(log_probs, state, no_repeat_ngram).argmax()
    token = tokens[column]

    # 2. Choose its form.
    assert prediction.forms
    form_log_probs = prediction.forms(token[None, None])[0, 0]
    code = code_of(token, form_log_probs.argmax())
    log_prob = log_probs[column] + form_log_probs.max()

    # 3. Move on to the next slot.
    slot_tracks = jax.tree.map(lambda x: x[0, 0], state.next_tracks)
    next_tracks = tracks.after(network.hints, slot_tracks, code, Padded(source, sources.lengths[0]))
    # Where an entry has this token, the match before it grows by one and passes to the next entry.
    longer_matches = jnp.where(state.columns == column, state.match_lengths + 1, 0)
    next_state = GreedyState(
        cache=cache,
        next_tracks=jax.tree.map(lambda x: x[None, None], next_tracks),
        columns=jnp.append(state.columns, column),
        match_lengths=jnp.pad(longer_matches, (1, 0)),
    )
    return token != network.special.sep, next_state, code, log_prob


def _without_repeats(
    log_probs: Float[Array, "C"], state: GreedyState, no_repeat_ngram: Int[Array, ""]
) -> Float[Array, "C"]:
    """Bans each token that has followed the last n - 1 tokens before.

    After "a b c a b", the match lengths of the five entries are 0 0 2 0 0. So for n = 3, "c" is
    banned. `Rules` has this ban too, but for an n that is fixed when it is traced. Here n is an
    input of the graph.
    """
    would_repeat = state.match_lengths >= no_repeat_ngram - 1
    past_the_end = log_probs.shape[0]
    banned_columns = jnp.where(would_repeat, state.columns, past_the_end)
    return log_probs.at[banned_columns].set(IMPOSSIBLE, mode="drop", wrap_negative_indices=False)


def _as_batch(source: Int[Array, "S"]) -> Padded[Array]:
    return Padded(source[None], jnp.full(1, source.shape[0]))
