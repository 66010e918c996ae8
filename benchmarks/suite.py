"""Holds the samples and the measurements that several of the benchmark's tables share."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import bison_jax
from benchmarks import isolation
from benchmarks.workload import Measurement, Pair, TimingJob, nested_samples, read_pairs
from bison_jax.models import backbone, hub

# The examples in each sample at scale 1, which take a minute or two on two cores.
_SAMPLE_SIZES = {
    "sharc": {"plain": 12, "exact": 64, "single": 16, "batched": 64, "block": 512},
    "dd": {"plain": 4, "exact": 16, "single": 16, "batched": 64, "block": 512},
}


class Peak(NamedTuple):
    """Holds the FLOP/s of large matrix products in both libraries."""

    device: str
    dtype: str
    in_jax: float
    in_pytorch: float

    @property
    def highest(self) -> float:
        return max(self.in_jax, self.in_pytorch)


class Suite:
    """Makes the jobs of one run of the benchmark, and measures each only once."""

    def __init__(
        self, backbone_name: str, scale: float, repeats: int, workdir: Path | None
    ) -> None:
        self.backbone = backbone_name
        self.scale = scale
        self.repeats = repeats
        self.workdir = workdir  # where benchmarks.comparison has put its trained models
        folder = hub.local_folder(backbone_name, with_weights=False)
        self.encoder = backbone.encoder_config(backbone.read_description(folder))
        self._samples: dict[str, dict[str, list[Pair]]] = {}  # by data set, and then by name
        self._measurements: dict[str, Measurement] = {}

    @functools.cached_property
    def peak(self) -> Peak:
        device, dtype, in_jax = isolation.run("ours.peak")
        return Peak(device, dtype, in_jax, in_pytorch=isolation.run("peers.peak"))

    def scaled(self, count: int) -> int:
        return math.ceil(count * self.scale)

    def config(self, name: str) -> bison_jax.Config:
        """Returns a shipped config, with the backbone that is being timed."""
        config = bison_jax.get_config(name)
        config.model.name = self.backbone
        return config

    def job(self, config_name: str, sample_name: str) -> TimingJob:
        """Returns the job of running a shipped config on a sample of its test set."""
        data_set = config_name.removesuffix("_fast")
        if data_set not in self._samples:
            self._samples[data_set] = self._draw_samples(data_set)
        return TimingJob(
            self.config(config_name), self._samples[data_set][sample_name], self.repeats
        )

    def measure(self, function: str, job: TimingJob) -> Measurement:
        """Runs a contender's function on the job, unless another table has already done so."""
        key = repr((function, job))
        if key not in self._measurements:
            self._measurements[key] = isolation.run(function, job)
        return self._measurements[key]

    def _draw_samples(self, data_set: str) -> dict[str, list[Pair]]:
        sizes = {name: self.scaled(size) for name, size in _SAMPLE_SIZES[data_set].items()}
        samples = nested_samples(read_pairs(self.config(data_set)), list(sizes.values()))
        return {name: samples[size] for name, size in sizes.items()}
