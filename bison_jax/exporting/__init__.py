"""A model as a folder that runs without JAX: one ONNX graph, and small programs around it."""
