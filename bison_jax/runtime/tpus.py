"""Lists the TPUs that the `plan` command can compile for without having one."""

from typing import NamedTuple


class Tpu(NamedTuple):
    """Describes a slice of TPUs as the compiler needs it."""

    topology: str
    gibibytes: int  # of memory on each device
    chip_config: str = "default"


TPUS = {
    "v4-8": Tpu("v4:2x2x1", 32, "megacore"),  # JAX takes a chip's two cores as one device.
    "v5e-4": Tpu("v5e:2x2", 16),
    "v5e-8": Tpu("v5e:2x4", 16),
    "v6e-8": Tpu("v6e:2x4", 32),
}

# With these environment variables, the compiler asks no server what machine it is on.
# The topology overrides the accelerator's type that is given here.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Compiling takes no device from another process.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
