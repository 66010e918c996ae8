"""Checks that this host's devices compute what its CPU does in float32, and times generation."""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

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


class _Tolerances(NamedTuple):
    logits: float  # a relative error
    gradients: float  # a relative error
    log_prob: float  # an absolute error


_TOLERANCES_BY_DTYPE = {
    "float32": _Tolerances(logits=1e-4, gradients=1e-3, log_prob=2e-3),
    "bfloat16": _Tolerances(logits=0.04, gradients=0.12, log_prob=0.2),
}
# Generation is checked with the paper's model, and with one that has a cache.
_TITLE_BY_IS_CACHED = {False: "full layout", True: "cache and pointer"}
_BATCH_ROWS = 2
_MIN_COMPARED_OUTPUTS = 2
_SOURCES_PER_CPU_DEVICE = 4
_SOURCES_PER_ACCELERATOR = 512
_TRAINING_COST_IN_PASSES = 3  # A backward pass costs twice as much as a forward pass.


def findings(backbone: epath.Path, params: Params) -> Iterator[Finding]:
    # 1. Compute the expected logits and gradients, on the CPU and in float32.
    reference_models = {
        is_cached: subject.model(backbone, "float32", is_cached=is_cached)
        for is_cached in _TITLE_BY_IS_CACHED
    }
    paper_model = reference_models[False]
    placeholder_id = paper_model.codec.special.mask
    cpu_params = _on_cpu(params)
    batch = _example_batch(paper_model)
    reference_pass = functools.partial(_logits_and_gradients, paper_model.network, placeholder_id)
    expected = jax.device_get(jax.jit(reference_pass)(cpu_params, _on_cpu(batch)))

    device_params = runner.place(params)
    for dtype, tolerances in _TOLERANCES_BY_DTYPE.items():
        # 2. Compare those of each device with them.
        network = subject.model(backbone, dtype, is_cached=False).network
        logits_error, gradients_error = _pass_errors(
            network, placeholder_id, device_params, batch, expected
        )
        yield Finding(f"{dtype} logits", logits_error, tolerances.logits, "relative error")
        yield Finding(f"{dtype} gradients", gradients_error, tolerances.gradients, "relative error")

        # 3. Compare the tokens that the devices generate, and time them in their usual dtype.
        for is_cached, title in _TITLE_BY_IS_CACHED.items():
            model = subject.model(backbone, dtype, is_cached).with_params(device_params)
            sources = _generation_sources()
            error = _generation_error(model, sources, reference_models[is_cached], cpu_params)
            yield Finding(f"{dtype} tokens, {title}", error, tolerances.log_prob, "log-probability")
            if dtype == devices.compute_dtype("auto"):
                yield _generation_speed(model, sources, dtype, is_cached)


def _on_cpu(tree: Any) -> Any:
    return jax.device_put(tree, device=jax.local_devices(backend="cpu")[0])


def _example_batch(model: Model) -> Batch[np.ndarray]:
    rows = subject.examples(_BATCH_ROWS)
    encoded_targets = model.codec.tokenizer.encode(references(rows))
    closed_targets = [[*ids, model.codec.special.sep] for ids in encoded_targets]
    targets = pad(closed_targets, _BATCH_ROWS, subject.SLOTS)
    sources = _padded_sources(model, [row.source for row in rows])
    return Batch(sources, targets, np.arange(_BATCH_ROWS))


def _padded_sources(model: Model, texts: list[str]) -> Padded[np.ndarray]:
    token_ids = [encoded.ids for encoded in model.codec.encode_sources(texts)]
    return pad(token_ids, len(texts), subject.SOURCE_LIMIT)


def _logits_and_gradients(
    network: Network, placeholder_id: int, params: Params, batch: Batch[Array]
) -> Any:
    """Returns the logits with every other slot covered, and the gradients of the loss.

    Each array gets a first axis of size 1, along which the devices' results are joined.
    """
    slots = jnp.indices(batch.targets.ids.shape)[1]  # [B, T], each row counting from 0
    slot_ids = jnp.where(slots % 2 == 1, placeholder_id, batch.targets.ids)
    all_visible = slots >= 0
    logits = _logits(network, params, batch.sources, Query(slot_ids, all_visible, slots))

    # Given a key for dropout, the network computes attention in the way that training does.
    placeholders_key, dropout_key = jax.random.split(jax.random.key(0))
    keys = Keys(placeholders_key, dropout_key)
    hiding = PlaceholdersConfig(strategy="bernoulli", mean=0.5, std=0, loss_on="all", suffix=0)
    gradients = jax.grad(lambda params: network.loss(params, batch, keys, hiding).total)(params)
    return jax.tree.map(lambda array: array[None], (logits, gradients))


@functools.partial(jax.jit, static_argnums=0)
def _logits(network: Network, params: Params, sources: Padded[Array], query: Query) -> Array:
    return network.run_pass(params, sources, query, None).prediction.logits


def _pass_errors(
    network: Network, placeholder_id: int, params: Params, batch: Batch[np.ndarray], expected: Any
) -> tuple[float, float]:
    """Runs the same batch on every device, and returns the errors of the logits and gradients."""
    device_count = devices.device_count()
    repeated_batch = jax.tree.map(lambda array: np.concatenate([array] * device_count), batch)
    call = runner.Call(_logits_and_gradients, (network, placeholder_id), (params,), repeated_batch)
    logits, gradients = runner.run([call])[0]
    expected_logits, expected_gradients = expected
    return _relative_error(logits, expected_logits), _relative_error(gradients, expected_gradients)


def _relative_error(actual: Any, expected: Any) -> float:
    """Returns the error of the device that is furthest off.

    The arrays of `actual` have a first axis for the devices, and those of `expected` one of size 1.
    """

    def error_of_device(device: int) -> float:
        difference = jax.tree.map(lambda ours, cpus: ours[device] - cpus[0], actual, expected)
        return _norm(difference) / _norm(expected)

    errors = [error_of_device(device) for device in range(devices.device_count())]
    return float(np.max(errors))


def _norm(tree: Any) -> float:
    return float(np.linalg.norm([np.linalg.norm(array) for array in jax.tree.leaves(tree)]))


def _generation_sources() -> list[str]:
    is_cpu = devices.platform() == "cpu"
    per_device = _SOURCES_PER_CPU_DEVICE if is_cpu else _SOURCES_PER_ACCELERATOR
    return [row.source for row in subject.examples(devices.device_count() * per_device)]


def _generation_error(
    model: Model, sources: list[str], reference_model: Model, cpu_params: Params
) -> float:
    """Generates on the devices, and returns the largest error of a token's log-probability."""
    generations = model.generate(sources, min_length=subject.SLOTS)
    # The devices take the sources in turn, so the first outputs hold one from each.
    compared = generations[: max(devices.device_count(), _MIN_COMPARED_OUTPUTS)]
    return max(_token_error(reference_model, cpu_params, generation) for generation in compared)


def _token_error(reference_model: Model, cpu_params: Params, generation: Generation) -> float:
    """Returns how far the CPU disagrees with an output, in log-probability.

    That is how far a token lies below the CPU's best one, or how far the CPU's figure for it lies
    from the device's. The CPU is shown the device's tokens before each slot, so that a near tie
    cannot set the two on different paths.
    """
    special = reference_model.codec.special
    slots = np.arange(subject.SLOTS)
    if len(generation.token_ids) != len(slots):
        return np.inf

    # Row i has the tokens before slot i, and reads slot i. For the tokens a, b and c, that is:
    #   _ _ _
    #   a _ _
    #   a b _
    slot_ids = np.where(slots < slots[:, None], generation.token_ids, special.mask)
    sources = _padded_sources(reference_model, [generation.source] * len(slots))
    # Unlike the constructor, `_make` is not annotated to take only JAX's arrays.
    query = Query._make([slot_ids, np.ones_like(slot_ids, bool), slots[:, None]])
    logits_of_rows = _logits(reference_model.network, cpu_params, _on_cpu(sources), _on_cpu(query))
    logits = np.array(logits_of_rows)[:, 0]  # [T, V]
    logits[:, list(reference_model.codec.banned)] = -np.inf
    log_probs = logits - np.logaddexp.reduce(np.float64(logits), axis=1, keepdims=True)

    chosen_log_probs = log_probs[slots, generation.token_ids]
    # The minimum length kept the device from choosing [SEP].
    best_log_probs = np.delete(log_probs, special.sep, axis=1).max(axis=1)
    shortfalls = best_log_probs - chosen_log_probs
    differences = np.abs(chosen_log_probs - generation.log_probs)
    return float(np.max([shortfalls, differences]))


def _generation_speed(model: Model, sources: list[str], dtype: str, is_cached: bool) -> Finding:
    """Times generation. The model must have generated these sources before, to be compiled."""
    start = time.perf_counter()
    generations = model.generate(sources, min_length=subject.SLOTS)
    outputs_per_second = len(generations) / (time.perf_counter() - start)
    operations_per_second = outputs_per_second * _operations_per_output(model, is_cached)
    # Only this host was timed, but the peak is that of all hosts.
    share_of_peak = operations_per_second * hosts.count() / devices.peak_operations(dtype)
    return Finding(
        f"generation, {_TITLE_BY_IS_CACHED[is_cached]}",
        subject.SLOTS * outputs_per_second,
        note=f"tokens/s in {dtype}: {share_of_peak:.0%} of the peak",
    )


def _operations_per_output(model: Model, is_cached: bool) -> float:
    """Counts one forward pass with a cache, and one for each slot without."""
    training_work = arithmetic.work(
        model.network,
        examples=1,
        sources=subject.SOURCE_LIMIT,
        targets=subject.SLOTS,
        slots=subject.SLOTS,
    )
    one_pass = training_work.operations / _TRAINING_COST_IN_PASSES
    return one_pass if is_cached else subject.SLOTS * one_pass
