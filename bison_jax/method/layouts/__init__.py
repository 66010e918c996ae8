"""A layout says which tokens attend to which. Each overrides parts of the paper's `FullLayout`."""

from bison_jax.method.layouts import any_order, block, full, stream

# The class for each model.layout.
LAYOUTS = {
    "full": full.FullLayout,
    "block": block.BlockLayout,
    "stream": stream.StreamLayout,
    "any": any_order.AnyOrderLayout,
}
