"""`plan` compiles the real train step and decoder for a TPU that need not be there."""

import dataclasses
import importlib.util
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled

from bison_jax.config import AUTO, BERT_BASE, Config, with_values
from bison_jax.data.batches import Batch, pad, padded_width
from bison_jax.errors import UserError, is_out_of_memory
from bison_jax.inference import planning
from bison_jax.inference.decoder import JobChunk
from bison_jax.inference.model import Model
from bison_jax.runtime.devices import AXIS, length_step, map_all_devices, memory_scale
from bison_jax.runtime.tpus import TPUS
from bison_jax.tasks import load_splits
from bison_jax.training.choosing.facts import Machine
from bison_jax.training.choosing.steps import busy_batch_size
from bison_jax.training.running import arithmetic, memory
from bison_jax.training.running.preparing import choose_and_prepare, starting_point
from bison_jax.training.running.step import TrainState, choose_passes
from bison_jax.training.running.trainable import SplitParams, Trainable
from bison_jax.training.running.trainer import make_step

_GIB = 2**30
_FLOAT32_BYTES = 4
_MANY_EXAMPLES = 2**20

Program = tuple[Any, tuple[Any, ...]]  # a mapped function, and the shapes of its arguments


def report(config: Config, accelerator: str) -> Iterator[str]:
    """Yields lines that say whether the longest step and the longest generation fit."""
    devices = _devices(accelerator)
    capacity = int(TPUS[accelerator].gibibytes * _GIB)  # of one device, in bytes
    machine = Machine("tpu", len(devices), memory_scale(capacity))
    batch_size = config.train.batch_size or busy_batch_size(machine)
    config, model = resolved(config)
    weights = arithmetic.weight_count(model.network)
    yield (
        f"{accelerator}: {len(devices)} devices of {capacity / _GIB:g} GiB. "
        f"{weights / 1e6:.0f} M weights, products in {model.network.config.dtype}."
    )
    yield from _report_training(config, model, batch_size, devices, capacity)
    yield from _report_generation(config, model, devices, capacity)


def _report_training(
    config: Config, model: Model, batch_size: int, devices: Sequence[jax.Device], capacity: int
) -> Iterator[str]:
    network = model.network
    slots = model.settings.max_target_length
    width = _widest(model)
    length = width + int(network.tokens_after_source(slots, slots))
    rows = math.ceil(batch_size / len(devices))
    passes = config.train.accumulation or choose_passes(rows, length, network.config, "tpu")
    passes = min(rows, passes)

    def compile_step(passes: int, rematerialize: bool) -> Compiled | None:
        tried = with_values(config, {"train.rematerialize": rematerialize})
        return _compile(training(tried, model, math.ceil(rows / passes), passes, devices), capacity)

    yield f"\nLongest training step: {rows} rows of {length} tokens each, in {passes} pass(es)."
    work = arithmetic.work(network, examples=1, sources=width, targets=slots, slots=slots)
    yield f"  arithmetic  about {batch_size * work.operations / 1e12:.3g} TFLOP a step"
    compiled = compile_step(passes, config.train.rematerialize)
    yield from _describe(compiled, capacity, arithmetic.weight_count(network))
    if compiled is not None:
        return
    for option in memory.lower_memory_options(rows, passes, config.train.rematerialize):
        if compile_step(*option):
            yield f"  advice      It fits with {memory.as_flags(*option)}."
            return
    yield f"  advice      {memory.STATE_ADVICE}."


def _report_generation(
    config: Config, model: Model, devices: Sequence[jax.Device], capacity: int
) -> Iterator[str]:
    if config.decode.batch_size:
        rows = math.ceil(config.decode.batch_size / len(devices))
    else:
        rows = planning.default_rows(model.network, _MANY_EXAMPLES, "tpu")
    yield f"\nLongest generation: {rows} rows a device."
    compiled = _compile(decoding(model, rows, devices), capacity)
    yield from _describe(compiled, capacity, arithmetic.weight_count(model.network))
    if compiled is None:
        yield f"  advice      {memory.DECODING_ADVICE}."
        return
    # Beside the model that generates, the train step holds its weights and two moments.
    shares = _shares(config, model)
    state_size = 3 * _size(shares.trained) + _size(shares.fixed)
    total = _bytes(compiled) + _FLOAT32_BYTES * state_size
    verdict = "fits" if total <= capacity else f"does not fit. {memory.DECODING_ADVICE}"
    yield f"  in training {total / _GIB:.2f} GiB with the train step's state: {verdict}"


def resolved(config: Config) -> tuple[Config, Model]:
    """Returns the config and the model as they would be on an accelerator.

    Data is read only where the limits on the lengths have to come from it.
    """
    if config.model.dtype == "auto":
        config = with_values(config, {"model.dtype": "bfloat16"})
    if config.model.name == AUTO:  # This machine's devices are not the ones to choose by.
        config = with_values(config, {"model.name": BERT_BASE})
    if None in (config.data.max_source_length, config.data.max_target_length):
        start = choose_and_prepare(config, load_splits(config.data)).start
    else:
        start = starting_point(config)
    return start.config, start.model


def training(
    config: Config, model: Model, rows: int, passes: int, devices: Sequence[jax.Device]
) -> Program:
    """Returns the train step for the longest sequences, with this many rows in each pass."""
    step, optimizer = make_step(config, model.network)
    shares = _shares(config, model)
    state = TrainState(shares.trained, jax.eval_shape(optimizer.init, shares.trained))
    sources = pad([], rows, _widest(model))
    targets = pad([], rows, model.settings.max_target_length)
    one_pass = Batch(sources, targets, sources.lengths)
    batch = jax.tree.map(lambda array: np.stack([array] * passes), one_pass)
    arguments = (state, batch, np.int32(0), np.float32(0), shares.fixed)

    def on_each_device(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(devices), *array.shape), array.dtype)

    mapped = map_all_devices(step, donate=(0,), devices=devices)
    return mapped, jax.tree.map(on_each_device, arguments)


def decoding(model: Model, rows: int, devices: Sequence[jax.Device]) -> Program:
    """Returns the decoding loop for the longest sources and outputs."""
    model = dataclasses.replace(model, params=model.network.shapes)
    decoder = model.decoder(model.settings.strategy).with_plan(platform="tpu")
    decoder = decoder.with_room(model.settings.max_target_length)
    call = decoder.call(JobChunk([], rows, model.settings.max_source_length), len(devices))
    shapes = jax.eval_shape(lambda *trees: trees, call.shared, call.examples)
    return call.program(Mesh(np.array(devices), (AXIS,))), shapes


def _shares(config: Config, model: Model) -> SplitParams:
    """Splits the weights into those that train and the rest, as arrays that take no memory."""
    zeros = jax.tree.map(
        lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), model.network.shapes
    )
    return Trainable.from_config(config, model.network).split(zeros, seed=0)


def _size(params: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def _widest(model: Model) -> int:
    limit = model.settings.max_source_length
    slots = model.settings.max_target_length
    return padded_width(limit, slots, length_step("tpu"), model.codec.positions)


def _devices(accelerator: str) -> Sequence[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('plan needs the TPU compiler, on Linux. Run: pip install "jax[tpu]"')
    from jax.experimental import topologies

    tpu = TPUS[accelerator]
    topology = topologies.get_topology_desc(tpu.topology, "tpu", chip_config_name=tpu.chip_config)
    return list(topology.devices)


def _compile(program: Program, capacity: int) -> Compiled | None:
    """Compiles a program, and returns None if it does not fit a device."""
    function, shapes = program
    try:
        compiled = function.lower(*shapes).compile()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return compiled if _bytes(compiled) <= capacity else None


def _bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return int(arrays + sizes.generated_code_size_in_bytes - sizes.alias_size_in_bytes)


def _describe(compiled: Compiled | None, capacity: int, weights: int) -> Iterator[str]:
    """Yields a program's memory, and what its compiled text shows of products and reductions."""
    if compiled is None:
        yield f"  memory      more than {capacity / _GIB:g} GiB a device: does not fit"
        return
    yield f"  memory      {_bytes(compiled) / _GIB:.2f} GiB a device: fits"
    text = compiled.as_text() or ""
    products = re.findall(r" (?:convolution|dot)\((%[\w.\-]+), (%[\w.\-]+)\)", text)
    # At the default precision a TPU rounds float32 operands to bfloat16 as it reads them.
    exact = re.findall(r" (?:convolution|dot)\(.*operand_precision=\{high", text)
    yield f"  products    {len(products)}, of which {len(products) - len(exact)} in bfloat16"
    # The compiler cuts a large reduction into parts, so their sizes tell whether it is only one.
    parts = re.findall(r" = (.*) all-reduce(?:-start)?\(", text)
    if parts:
        reduced = 0
        for shape in re.findall(r"\w\[([\d,]+)\]", " ".join(parts)):
            reduced += math.prod(int(size) for size in shape.split(","))
        yield f"  reduction   of {reduced / weights:.2f} times the weights, in {len(parts)} part(s)"
