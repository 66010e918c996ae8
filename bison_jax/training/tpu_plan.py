"""The real train step and decoder, compiled ahead of time for a TPU that need not be there."""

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
from bison_jax.inference.batching import Decoder
from bison_jax.inference.demand import demand_for
from bison_jax.inference.model import Model
from bison_jax.runtime.devices import AXIS, length_step, map_all_devices, memory_scale
from bison_jax.runtime.tpus import TPUS
from bison_jax.tasks import load_splits
from bison_jax.training.choosing import resolving
from bison_jax.training.running import arithmetic, memory
from bison_jax.training.running.preparing import prepare, starting_point
from bison_jax.training.running.step import TrainState, choose_passes
from bison_jax.training.running.trainable import Shares, Trainable
from bison_jax.training.running.trainer import make_step

_GIB = 2**30
Program = tuple[Any, tuple[Any, ...]]  # a mapped function, and the shapes of its arguments


def report(config: Config, accelerator: str) -> Iterator[str]:
    devices, room = _devices(accelerator), TPUS[accelerator].gibibytes * _GIB
    given, (config, model) = config.train.batch_size, resolved(config)
    network, slots, width = model.network, model.settings.max_target_length, _widest(model)
    size = given or resolving.busy_batch_size(len(devices), memory_scale(int(room)))
    weights = arithmetic.weight_count(network)
    trained, fixed, _ = _shares(config, model)
    rows, length = math.ceil(size / len(devices)), width + int(network.slot_tokens(slots, slots))
    passes = config.train.accumulation or choose_passes(rows, length, network.config, "tpu")
    passes, rematerialize = min(rows, passes), config.train.rematerialize
    yield (
        f"{accelerator}: {len(devices)} devices of {room / _GIB:g} GiB. "
        f"{weights / 1e6:.0f} M weights, products in {network.config.dtype}."
    )

    def compile_training(passes: int, rematerialize: bool) -> Compiled | None:
        config.train.rematerialize = rematerialize
        return _compile(training(config, model, math.ceil(rows / passes), passes, devices), room)

    yield f"\nLongest training step: {rows} rows of {length} tokens each, in {passes} pass(es)."
    work = arithmetic.work(network, examples=1, sources=width, targets=slots, slots=slots)
    yield f"  arithmetic  about {size * work.operations / 1e12:.3g} TFLOP a step"
    compiled = compile_training(passes, rematerialize)
    yield from _facts(compiled, room, weights)
    if compiled is None:
        options = memory.thriftier(rows, passes, rematerialize)
        fitting = next((option for option in options if compile_training(*option)), None)
        advice = f"It fits with {memory.as_flags(*fitting)}" if fitting else memory.STATE_ADVICE
        yield f"  advice      {advice}."

    rows = math.ceil((config.decode.batch_size or 0) / len(devices))
    rows = rows or planning.default_rows(network, examples=2**20, platform="tpu")
    yield f"\nLongest generation: {rows} rows a device."
    compiled = _compile(decoding(model, rows, devices), room)
    yield from _facts(compiled, room, weights)
    if compiled is None:
        yield f"  advice      {memory.DECODING_ADVICE}."
    else:
        # Beside the model that generates, the train step holds its weights and two moments.
        total = _bytes(compiled) + 4 * sum(x.size for x in jax.tree.leaves([*3 * [trained], fixed]))
        verdict = "fits" if total <= room else f"does not fit. {memory.DECODING_ADVICE}"
        yield f"  in training {total / _GIB:.2f} GiB with the train step's state: {verdict}"


def resolved(config: Config) -> tuple[Config, Model]:
    """As on an accelerator. Data is read only where the lengths have to come from it."""
    dtype = "bfloat16" if config.model.dtype == "auto" else config.model.dtype
    config = with_values(config, {"model.dtype": dtype})
    if config.model.name == AUTO:  # This machine's devices are not the ones to choose by.
        config = with_values(config, {"model.name": BERT_BASE})
    if None in (config.data.max_source_length, config.data.max_target_length):
        run = prepare(config, load_splits(config.data))
        return run.config, run.model
    start = starting_point(config)
    return start.config, start.model


def training(
    config: Config, model: Model, rows: int, passes: int, devices: Sequence[jax.Device]
) -> Program:
    step, optimizer = make_step(config, model.network)
    params, fixed, _ = _shares(config, model)
    state = TrainState(params, jax.eval_shape(optimizer.init, params))
    sources = pad([], rows, _widest(model))
    one_pass = Batch(sources, pad([], rows, model.settings.max_target_length), sources.lengths)
    batch = jax.tree.map(lambda x: np.stack([x] * passes), one_pass)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((len(devices), *x.shape), x.dtype),
        (state, batch, np.int32(0), np.float32(0), fixed),
    )
    return map_all_devices(step, donate=(0,), devices=devices), shapes


def decoding(model: Model, rows: int, devices: Sequence[jax.Device]) -> Program:
    limit, demand = model.settings.max_source_length, demand_for(model, model.settings.strategy)
    plan = planning.Plan(model.network, demand, limit, platform="tpu")
    call = Decoder(plan, model.network.shapes).call([], rows, limit, len(devices))
    shapes = jax.eval_shape(lambda *trees: trees, call.shared, call.examples)
    return call.program(Mesh(np.array(devices), (AXIS,))), shapes


def _shares(config: Config, model: Model) -> Shares:
    """Of arrays that take no memory."""
    zeros = jax.tree.map(lambda x: np.broadcast_to(np.float32(0), x.shape), model.network.shapes)
    return Trainable.of(config, model.network).split(zeros, seed=0)


def _widest(model: Model) -> int:
    limit, slots = model.settings.max_source_length, model.settings.max_target_length
    return padded_width(limit, slots, length_step("tpu"), model.codec.positions)


def _devices(accelerator: str) -> Sequence[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('plan needs the TPU compiler, on Linux. Run: pip install "jax[tpu]"')
    from jax.experimental import topologies

    tpu = TPUS[accelerator]
    topology = topologies.get_topology_desc(tpu.topology, "tpu", chip_config_name=tpu.chip_config)
    return list(topology.devices)


def _compile(program: Program, room: int) -> Compiled | None:
    """None if it does not fit."""
    try:
        function, shapes = program
        compiled = function.lower(*shapes).compile()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return compiled if _bytes(compiled) <= room else None


def _bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    parts = (sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes)
    return int(sum(parts) + sizes.generated_code_size_in_bytes - sizes.alias_size_in_bytes)


def _facts(compiled: Compiled | None, room: int, weights: int) -> Iterator[str]:
    if compiled is None:
        yield f"  memory      more than {room / _GIB:g} GiB a device: does not fit"
        return
    yield f"  memory      {_bytes(compiled) / _GIB:.2f} GiB a device: fits"
    text = compiled.as_text() or ""
    products = re.findall(r" (?:convolution|dot)\((%[\w.\-]+), (%[\w.\-]+)\)", text)
    # At the default precision a TPU rounds float32 operands to bfloat16 as it reads them.
    exact = len(re.findall(r" (?:convolution|dot)\(.*operand_precision=\{high", text))
    yield f"  products    {len(products)}, of which {len(products) - exact} in bfloat16"
    # The compiler cuts a large reduction into parts, so their sizes tell whether it is only one.
    if parts := re.findall(r" = (.*) all-reduce(?:-start)?\(", text):
        shapes = re.findall(r"\w\[([\d,]+)\]", " ".join(parts))
        size = sum(math.prod(map(int, shape.split(","))) for shape in shapes)
        yield f"  reduction   of {size / weights:.2f} times the weights, in {len(parts)} part(s)"
