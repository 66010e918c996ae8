"""A layout says which tokens attend to which. Another one overrides parts of the paper's."""

from bison_jax.method.layouts import block, full, stream

LAYOUTS = {
    "full": full.FullLayout,
    "block": block.BlockLayout,
    "stream": stream.StreamLayout,
}
