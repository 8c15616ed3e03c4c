"""Writes a graph as standard ONNX: `rules` turn nodes into steps, and `assembly` turns those into a message."""
