"""The real train step and decoder, compiled ahead of time for a TPU that need not be there."""

import copy
import dataclasses
import functools
import importlib.util
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bison_jax import networks, parallel
from bison_jax.blueprint import Blueprint, Settings, read_backbone
from bison_jax.config import Config
from bison_jax.data import splits
from bison_jax.data.batches import Batch, padded_width
from bison_jax.decoding import batching
from bison_jax.decoding.layouts import Sources
from bison_jax.decoding.tokens import Rules
from bison_jax.errors import UserError
from bison_jax.tasks import TASKS
from bison_jax.text.spelling import Spelling
from bison_jax.tpus import TPUS
from bison_jax.training import arithmetic, inputs, memory
from bison_jax.training.optimizer import make_optimizer, make_schedule
from bison_jax.training.step import State, choose_passes
from bison_jax.training.trainer import per_device_step, slot_copies

_GIB = 2**30


class Program(NamedTuple):
    """A function of one device, and the shapes of its arguments."""

    function: Any
    arguments: tuple[Any, ...]
    donate: tuple[int, ...] = ()

    def mapped(self, devices: Sequence[Any]) -> tuple[Any, Any]:
        """The function and the shapes, for all of `devices`."""
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(devices), *np.shape(x)), jax.numpy.result_type(x)),
            self.arguments,
        )
        return parallel.map_devices(self.function, self.donate, devices), shapes


def report(config: Config, accelerator: str) -> Iterator[str]:
    devices, room = _devices(accelerator), TPUS[accelerator].gibibytes * _GIB
    config, blueprint = resolved(config)
    network, slots = blueprint.backbone.network, blueprint.settings.max_target_length
    width = _widest(config, blueprint, "tpu")
    rows, length = (
        math.ceil(config.train.batch_size / len(devices)),
        width + slot_copies(config) * slots,
    )
    passes = min(
        rows, config.train.accumulation or choose_passes(rows, length, network.config, "tpu")
    )
    weights = sum(x.size for x in jax.tree.leaves(networks.shapes(network)))
    yield (
        f"{accelerator}: {len(devices)} devices of {room / _GIB:g} GiB. "
        f"{weights / 1e6:.0f} M weights, products in {network.config.dtype}."
    )

    def compile_training(passes: int, rematerialize: bool) -> Any:
        changed = dataclasses.replace(
            config, train=dataclasses.replace(config.train, rematerialize=rematerialize)
        )
        return _compile(
            training(changed, blueprint, math.ceil(rows / passes), passes), devices, room
        )

    yield f"\nLongest training step: {rows} rows of {length} tokens each, in {passes} pass(es)."
    operations = config.train.batch_size * arithmetic.prices(network).of(
        width, length - width, slots
    )
    yield f"  arithmetic  about {operations / 1e12:.3g} TFLOP a step"
    compiled = compile_training(passes, config.train.rematerialize)
    yield from _facts(compiled, room, weights)
    if compiled is None:
        options = memory.thriftier(rows, passes, config.train.rematerialize)
        fitting = next((option for option in options if compile_training(*option)), None)
        advice = f"It fits with {memory.as_flags(*fitting)}" if fitting else memory.STATE_ADVICE
        yield f"  advice      {advice}."

    batch_size = config.decode.batch_size
    rows = (
        math.ceil(batch_size / len(devices))
        if batch_size
        else blueprint.layout.default_rows(2**20, False)
    )
    yield f"\nLongest generation: {rows} rows a device."
    compiled = _compile(decoding(config, blueprint, rows), devices, room)
    yield from _facts(compiled, room, weights)
    if compiled is None:
        yield f"  advice      {memory.DECODING_ADVICE}."
    else:
        # The program's arguments hold the weights already.
        total = _bytes(compiled) + 2 * 4 * weights
        verdict = "fits" if total <= room else f"does not fit. {memory.DECODING_ADVICE}"
        yield f"  in training {total / _GIB:.2f} GiB with Adam's moments: {verdict}"


def resolved(config: Config) -> tuple[Config, Blueprint]:
    """As on an accelerator. Data is read only where the lengths have to come from it."""
    config = copy.deepcopy(config)
    if config.model.dtype == "auto":
        config.model.dtype = "bfloat16"
    if None in (config.data.max_source_length, config.data.max_target_length):
        data = splits.load(config.data, TASKS[config.data.task].splits)
        prepared = inputs.prepare(config, data, with_weights=False)
        return prepared.config, prepared.blueprint
    (folder, _), settings = inputs.starting_point(config, with_weights=False), Settings.of(config)
    backbone = read_backbone(folder, settings, config.model.dropout, config.model.layers)
    return config, Blueprint(backbone, settings, Spelling())


def training(
    config: Config, blueprint: Blueprint, rows: int, passes: int, platform: str = "tpu"
) -> Program:
    network = blueprint.backbone.network
    optimizer = make_optimizer(schedule := make_schedule(config.train, 1000, network.config.width))
    params = networks.shapes(network)
    state = State(params, jax.eval_shape(optimizer.init, params))
    sizes = (
        (_widest(config, blueprint, platform),),
        (),
        (blueprint.settings.max_target_length,),
        (),
        (),
    )
    batch = Batch(*(np.zeros((passes, rows, *size), np.int32) for size in sizes))
    step = per_device_step(config, blueprint.backbone, optimizer, schedule)
    return Program(step, (state, batch, np.int32(0), np.int32(0)), donate=(0,))


def decoding(config: Config, blueprint: Blueprint, rows: int) -> Program:
    limit, (_, network, tokenizer) = blueprint.settings.max_source_length, blueprint.backbone
    strategy = blueprint.strategy(config.decode.strategy)
    decoder = batching.Decoder(blueprint.layout, Rules(tokenizer.special), strategy, limit)
    size = rows * batching.EXAMPLES_PER_ROW
    sources = Sources(*(np.zeros(shape, np.int32) for shape in ((size, limit), size)))
    arguments = (sources, np.int32(0), np.zeros((size, 2), np.uint32), decoder.plain_knobs)
    function = functools.partial(batching.decode_chunk, decoder, rows)
    return Program(function, (networks.shapes(network), *arguments))


def _widest(config: Config, blueprint: Blueprint, platform: str) -> int:
    settings, positions = blueprint.settings, blueprint.backbone.network.config.positions
    return padded_width(
        settings.max_source_length,
        settings.max_target_length,
        parallel.length_step(platform),
        positions,
    )


def _devices(accelerator: str) -> Sequence[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('plan needs the TPU compiler, on Linux. Run: pip install "jax[tpu]"')
    from jax.experimental import topologies

    tpu = TPUS[accelerator]
    topology = topologies.get_topology_desc(tpu.topology, "tpu", chip_config_name=tpu.chip_config)
    return list(topology.devices)


def _compile(program: Program, devices: Sequence[Any], room: int) -> Any:
    """None if it does not fit."""
    try:
        function, shapes = program.mapped(devices)
        compiled = function.lower(*shapes).compile()
    except Exception as error:
        if memory.is_exhausted(error):
            return None
        raise
    return compiled if _bytes(compiled) <= room else None


def _bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    parts = (sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes)
    return int(sum(parts) + sizes.generated_code_size_in_bytes - sizes.alias_size_in_bytes)


def _facts(compiled: Any, room: int, weights: int) -> Iterator[str]:
    if compiled is None:
        yield f"  memory      more than {room / _GIB:g} GiB a device: does not fit"
        return
    yield f"  memory      {_bytes(compiled) / _GIB:.2f} GiB a device: fits"
    text = compiled.as_text()
    products = re.findall(r" (?:convolution|dot)\((%[\w.\-]+), (%[\w.\-]+)\)", text)
    # At the default precision a TPU rounds float32 operands to bfloat16 as it reads them.
    exact = len(re.findall(r" (?:convolution|dot)\(.*operand_precision=\{high", text))
    yield f"  products    {len(products)}, of which {len(products) - exact} in bfloat16"
    # The compiler cuts a large reduction into parts, so their sizes tell whether it is only one.
    if parts := re.findall(r" = (.*) all-reduce(?:-start)?\(", text):
        shapes = re.findall(r"\w\[([\d,]+)\]", " ".join(parts))
        size = sum(math.prod(map(int, shape.split(","))) for shape in shapes)
        yield f"  reduction   of {size / weights:.2f} times the weights, in {len(parts)} part(s)"
