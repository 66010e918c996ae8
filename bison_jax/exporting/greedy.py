"""The exported graph: one source's codes in, and the codes of its greedy output out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import Padded
from bison_jax.exporting.graph import Graph, declared
from bison_jax.exporting.translation import Translator
from bison_jax.exporting.views import View, long_axes, view_of
from bison_jax.inference.model import Model
from bison_jax.method.bison import Bison
from bison_jax.method.heads.base import Kept
from bison_jax.method.hints import tracks
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.passes import IMPOSSIBLE
from bison_jax.models.layers import Cache, LayerCache, Params, row_log_softmax
from bison_jax.text.codes import code_of


class State(NamedTuple):
    layers: Cache  # with E entries: the source's, and one for each slot so far
    tracks: Tracks  # of the next slot
    columns: Int[Array, "E"]  # of each entry's token among the logits; -1 for the source's
    matches: Int[Array, "E"]  # how many of the last tokens equal those before each entry


def _sources(source: Int[Array, "S"]) -> Padded[Array]:
    return Padded(source[None], jnp.full(1, source.shape[0]))


def _begin(network: Bison, params: Params, source: Int[Array, "S"]) -> tuple[Kept, State]:
    memory = network.prefill(params, _sources(source))
    return memory.kept, State(
        memory.layers, memory.tracks, jnp.full_like(source, -1), jnp.zeros_like(source)
    )


def _step(
    network: Bison,
    banned: tuple[int, ...],
    params: Params,
    source: Int[Array, "S"],
    no_repeat_ngram: Int[Array, ""],
    kept: Kept,
    slot: Int[Array, ""],
    state: State,
) -> tuple[Array, State, Array, Array]:
    """Whether to go on, the next state, the slot's code, and its log-probability."""
    sources = _sources(source)
    found, layers = network.next_slot(params, sources, kept, state.layers, state.tracks, slot)
    tokens = found.tokens[0]
    is_banned = (tokens[:, None] == jnp.array(banned)).any(axis=1)
    log_probs = row_log_softmax(jnp.where(is_banned, IMPOSSIBLE, found.logits[0, 0]))
    repeating = jnp.where(state.matches >= no_repeat_ngram - 1, state.columns, tokens.shape[0])
    column = (
        log_probs.at[repeating].set(IMPOSSIBLE, mode="drop", wrap_negative_indices=False).argmax()
    )
    token = tokens[column]
    assert found.forms
    forms = found.forms(token[None, None])[0, 0]
    code = code_of(token, forms.argmax())
    first = jax.tree.map(lambda x: x[0, 0], state.tracks)
    after = tracks.after(network.hints, first, code, Padded(source, sources.lengths[0]))
    matches = jnp.pad(jnp.where(state.columns == column, state.matches + 1, 0), (1, 0))
    after = jax.tree.map(lambda x: x[None, None], after)
    state = State(layers, after, jnp.append(state.columns, column), matches)
    return token != network.special.sep, state, code, log_probs[column] + forms.max()


def as_onnx(model: Model, is_int8: bool) -> onnx.ModelProto:
    assert isinstance(model.network, Bison)
    network = model.network.with_config(dtype="float32", fused_attention=None)
    graph, params = Graph(is_int8), jax.device_get(model.params)
    translator = Translator(graph)

    def traced(function: Any, *trees: Any) -> Any:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trees, is_leaf=_is_view
        )
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        views = translator.run(jaxpr, jax.tree.leaves(trees, _is_view))
        return jax.tree.unflatten(jax.tree.structure(results), views)

    def argument(depth: int, like: Any, name: str | None = None) -> View:
        return view_of(graph.input(depth, name), long_axes(like.shape), like)

    width, entries = jax.export.symbolic_shape("S, E", constraints=["S >= 3", "E >= 3"])
    number, truth = (jax.ShapeDtypeStruct((), kind) for kind in (np.int32, np.bool_))
    source = argument(0, jax.ShapeDtypeStruct((width,), np.int32), "source")
    most, no_repeat_ngram = argument(0, number, "most"), argument(0, number, "no_repeat_ngram")
    translator.symbols["S"] = graph.op("Shape", source.tensor)
    weights = jax.tree.map(translator.constant, params)
    kept, first = traced(functools.partial(_begin, network), weights, source)

    def in_the_loop(x: View, grows: bool = True) -> Any:
        shape = [entries if grows and size == width else size for size in x.shape]
        return argument(1, jax.ShapeDtypeStruct(shape, x.dtype))

    slot, goes_on = argument(1, number), argument(1, truth)
    columns = in_the_loop(first.columns)
    state = State(
        tuple(LayerCache(*map(in_the_loop, layer)) for layer in first.layers),
        jax.tree.map(lambda x: in_the_loop(x, grows=False), first.tracks, is_leaf=_is_view),
        columns,
        in_the_loop(first.matches),
    )
    translator.symbols["E"] = graph.op("Shape", columns.tensor)
    step = functools.partial(_step, network, model.codec.banned)
    results = traced(step, weights, source, no_repeat_ngram, kept, slot, state)

    def packed(*trees: Any) -> list[Any]:
        return list(map(translator.packed, jax.tree.leaves(trees, _is_view)))

    given = [most.tensor, True, *(x for x, _ in packed(first))]
    *_, codes, log_probs = graph.loop(given, packed(slot, goes_on, state), packed(results))
    outputs = {"codes": declared(codes, int, ["T"]), "log_probs": declared(log_probs, float, ["T"])}
    return graph.model(packed(source, most, no_repeat_ngram), outputs)


def _is_view(x: object) -> bool:
    return isinstance(x, View)
