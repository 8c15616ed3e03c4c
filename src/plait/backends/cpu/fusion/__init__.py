"""Fusion that only the CPU has kernels for. It joins the kernels that `plait.lowering.fusion` has made."""
