"""Writes a model for other runtimes, and runs what was written for ONNX."""
