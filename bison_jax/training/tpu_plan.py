"""The real train step and decoder, compiled ahead of time for a TPU that need not be there."""

import copy
import functools
import importlib.util
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

from bison_jax.config import Config
from bison_jax.data.batches import Batch, pad, padded_width
from bison_jax.errors import UserError, is_out_of_memory
from bison_jax.inference import batching, planning
from bison_jax.inference.program import decode_chunk
from bison_jax.inference.request import make_options
from bison_jax.inference.spec import ModelSpec
from bison_jax.runtime.devices import length_step, map_devices
from bison_jax.runtime.tpus import TPUS
from bison_jax.tasks import load_splits
from bison_jax.training import arithmetic, input_pipeline, memory
from bison_jax.training.partial import Trained
from bison_jax.training.step import State, choose_passes
from bison_jax.training.trainer import make_step

_GIB = 2**30


class Program(NamedTuple):
    """A function of one device, and the shapes of its arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()

    def mapped(self, devices: Sequence[jax.Device]) -> tuple[Any, Any]:
        """The function and the shapes, for all of `devices`."""
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(devices), *np.shape(x)), jax.numpy.result_type(x)),
            self.arguments,
        )
        return map_devices(self.function, self.donate, devices), shapes


def report(config: Config, accelerator: str) -> Iterator[str]:
    devices, room = _devices(accelerator), TPUS[accelerator].gibibytes * _GIB
    config, spec = resolved(config)
    network, slots, width = spec.network, spec.settings.max_target_length, _widest(spec, "tpu")
    size, weights = config.train.batch_size, arithmetic.weight_count(network)
    trained, _ = Trained.of(config, network.config.layers).split(network.shapes, seed=0)
    rows, length = math.ceil(size / len(devices)), width + network.slot_copies * slots
    passes = config.train.accumulation or choose_passes(rows, length, network.config, "tpu")
    passes, rematerialize = min(rows, passes), config.train.rematerialize
    yield (
        f"{accelerator}: {len(devices)} devices of {room / _GIB:g} GiB. "
        f"{weights / 1e6:.0f} M weights, products in {network.config.dtype}."
    )

    def compile_training(passes: int, rematerialize: bool) -> Compiled | None:
        config.train.rematerialize = rematerialize
        return _compile(training(config, spec, math.ceil(rows / passes), passes), devices, room)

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
    compiled = _compile(decoding(spec, rows), devices, room)
    yield from _facts(compiled, room, weights)
    if compiled is None:
        yield f"  advice      {memory.DECODING_ADVICE}."
    else:
        # The program's arguments hold the weights already.
        total = _bytes(compiled) + 2 * 4 * sum(x.size for x in jax.tree.leaves(trained))
        verdict = "fits" if total <= room else f"does not fit. {memory.DECODING_ADVICE}"
        yield f"  in training {total / _GIB:.2f} GiB with Adam's moments: {verdict}"


def resolved(config: Config) -> tuple[Config, ModelSpec]:
    """As on an accelerator. Data is read only where the lengths have to come from it."""
    config = copy.deepcopy(config)
    if config.model.dtype == "auto":
        config.model.dtype = "bfloat16"
    if None in (config.data.max_source_length, config.data.max_target_length):
        inputs = input_pipeline.prepare(config, load_splits(config.data), with_weights=False)
        return inputs.config, inputs.spec
    return config, input_pipeline.starting_point(config, with_weights=False).spec


def training(
    config: Config, spec: ModelSpec, rows: int, passes: int, platform: str = "tpu"
) -> Program:
    step, optimizer = make_step(config, spec, total_steps=1000)
    trained = Trained.of(config, spec.network.config.layers)
    params, fixed = trained.split(spec.network.shapes, config.train.seed)
    state = State(params, jax.eval_shape(optimizer.init, params))
    sources = pad([], rows, _widest(spec, platform))
    one_pass = Batch(sources, pad([], rows, spec.settings.max_target_length), sources.lengths)
    batch = jax.tree.map(lambda x: np.stack([x] * passes), one_pass)
    return Program(step, (state, batch, np.int32(0), fixed), donate=(0,))


def decoding(spec: ModelSpec, rows: int) -> Program:
    function = functools.partial(decode_chunk, network=spec.network, row_count=rows)
    options = make_options(spec, spec.settings.strategy)
    options = planning.with_drafts(options, spec.network, rows, "tpu")
    chunk = batching.make_chunk([], rows, spec.settings.max_source_length, options)
    return Program(function, (spec.network.shapes, chunk, options))


def _widest(spec: ModelSpec, platform: str) -> int:
    limit, slots = spec.settings.max_source_length, spec.settings.max_target_length
    return padded_width(limit, slots, length_step(platform), spec.network.config.positions)


def _devices(accelerator: str) -> Sequence[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('plan needs the TPU compiler, on Linux. Run: pip install "jax[tpu]"')
    from jax.experimental import topologies

    tpu = TPUS[accelerator]
    topology = topologies.get_topology_desc(tpu.topology, "tpu", chip_config_name=tpu.chip_config)
    return list(topology.devices)


def _compile(program: Program, devices: Sequence[jax.Device], room: int) -> Compiled | None:
    """None if it does not fit."""
    try:
        function, shapes = program.mapped(devices)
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
