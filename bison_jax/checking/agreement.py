"""Whether this host's devices compute what its CPU does in float32."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array

from bison_jax.checking import subject
from bison_jax.checking.finding import Finding
from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch, Padded, pad
from bison_jax.data.examples import references
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys, Query
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, hosts, runner
from bison_jax.training.running import arithmetic

# The relative errors of logits and of gradients, and the error of a log-probability.
_LIMITS = {"float32": (1e-4, 1e-3, 2e-3), "bfloat16": (0.04, 0.12, 0.2)}
_ROWS = 2
_RELATIVE = "relative error"


def findings(backbone: epath.Path, params: Params) -> Iterator[Finding]:
    cpu = functools.partial(jax.device_put, device=jax.local_devices(backend="cpu")[0])
    reference = {x: subject.model(backbone, "float32", is_cached=x) for x in (False, True)}
    paper, rows, on_cpu = reference[False], subject.examples(_ROWS), cpu(params)
    texts, special = paper.codec.tokenizer.encode(references(rows)), paper.codec.special
    targets = pad([[*ids, special.sep] for ids in texts], _ROWS, subject.SLOTS)
    batch = Batch(_sources(paper, [row.source for row in rows]), targets, np.arange(_ROWS))
    one_pass = functools.partial(_pass, paper.network, special.mask)
    expected = jax.device_get(jax.jit(one_pass)(on_cpu, cpu(batch)))
    placed = runner.place(params)
    for_each_device = jax.tree.map(lambda x: np.concatenate([x] * devices.device_count()), batch)
    for dtype, (*limits, token_limit) in _LIMITS.items():
        network = subject.model(backbone, dtype, is_cached=False).network
        (found,) = runner.run(
            [runner.Call(_pass, (network, special.mask), (placed,), for_each_device)]
        )
        for name, *pair, limit in zip(
            ("logits", "gradients"), found, expected, limits, strict=True
        ):
            yield Finding(f"{dtype} {name}", _relative_error(*pair), limit, _RELATIVE)
        del found
        for is_cached, title in ((False, "full layout"), (True, "cache and pointer")):
            model = subject.model(backbone, dtype, is_cached).with_params(placed)
            sources = [row.source for row in subject.examples(_examples_to_write())]
            write = functools.partial(model.generate, sources, min_length=subject.SLOTS)
            # One from each device, as they take the sources in turn.
            some = write()[: max(devices.device_count(), _ROWS)]
            error = max(_token_error(reference[is_cached], on_cpu, cpu, each) for each in some)
            yield Finding(f"{dtype} tokens, {title}", error, token_limit, "log-probability")
            if dtype == devices.compute_dtype("auto"):
                start = time.perf_counter()
                examples = len(write()) / (time.perf_counter() - start)
                share = (
                    examples
                    * _operations(model, is_cached)
                    * hosts.count()
                    / devices.peak_operations(dtype)
                )
                note = f"tokens/s in {dtype}: {share:.0%} of the peak"
                yield Finding(f"generation, {title}", subject.SLOTS * examples, note=note)


def _operations(model: Model, is_cached: bool) -> float:
    """To write one output: a third of those to train on it, once or in every step."""
    sizes = {"sources": subject.SOURCE_LIMIT, "targets": subject.SLOTS, "slots": subject.SLOTS}
    one_pass = arithmetic.work(model.network, examples=1, **sizes).operations / 3
    return one_pass if is_cached else subject.SLOTS * one_pass


def _examples_to_write() -> int:
    return devices.device_count() * (4 if devices.platform() == "cpu" else 512)


def _sources(model: Model, texts: list[str]) -> Padded[np.ndarray]:
    return pad(
        [each.ids for each in model.codec.encode_sources(texts)], len(texts), subject.SOURCE_LIMIT
    )


def _pass(network: Network, placeholder: int, params: Params, batch: Batch[Array]) -> Any:
    """The logits with every other slot covered, and the loss's gradient, under a device axis."""
    slots = jnp.indices(batch.targets.ids.shape)[1]
    slot_ids = jnp.where(slots % 2 == 1, placeholder, batch.targets.ids)
    logits = _logits(network, params, batch.sources, Query(slot_ids, slots >= 0, slots))
    # With dropout's key, so that it takes the attention that training takes.
    keys, hiding = (
        Keys(*jax.random.split(jax.random.key(0))),
        PlaceholdersConfig("bernoulli", 0.5, 0, "all", 0),
    )
    gradient = jax.grad(lambda params: network.loss(params, batch, keys, hiding).total)(params)
    return jax.tree.map(lambda x: x[None], (logits, gradient))


@functools.partial(jax.jit, static_argnums=0)
def _logits(network: Network, params: Params, sources: Padded[Array], query: Query) -> Array:
    return network.run_pass(params, sources, query, None).prediction.logits


def _relative_error(found: Any, expected: Any) -> float:
    """Of the device that is furthest off."""

    def of_device(number: int) -> float:
        own = jax.tree.map(lambda x, y: x[number] - y[0], found, expected)
        return _norm(own) / _norm(expected)

    return float(np.max(list(map(of_device, range(devices.device_count())))))


def _norm(tree: Any) -> float:
    return float(np.linalg.norm([np.linalg.norm(x) for x in jax.tree.leaves(tree)]))


def _token_error(
    model: Model, params: Params, cpu: Callable[[Any], Any], generation: Generation
) -> float:
    """The CPU is shown the tokens before each slot, so that a near tie cannot set the two apart.

    The error is how far a token lies below its best one, or from the device's own figure for it.
    """
    special, slots = model.codec.special, np.arange(subject.SLOTS)
    if len(generation.token_ids) != len(slots):
        return np.inf
    slot_ids = np.where(slots < slots[:, None], generation.token_ids, special.mask)
    sources = _sources(model, [generation.source] * len(slots))
    query = Query._make([slot_ids, np.ones_like(slot_ids, bool), slots[:, None]])
    logits = np.array(_logits(model.network, params, *cpu((sources, query))))[:, 0]
    logits[:, list(model.codec.banned)] = -np.inf
    log_probs = logits - np.logaddexp.reduce(np.float64(logits), axis=1, keepdims=True)
    own, best = log_probs[slots, generation.token_ids], np.delete(log_probs, special.sep, 1).max(1)
    return float(np.max([best - own, np.abs(own - generation.log_probs)]))
