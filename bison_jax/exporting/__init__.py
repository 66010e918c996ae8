"""Exports a model as a folder that runs without JAX: one ONNX graph, and programs around it."""
