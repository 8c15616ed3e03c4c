"""Packages that depend on onnxruntime, run unmodified on it and on the stand-in."""
