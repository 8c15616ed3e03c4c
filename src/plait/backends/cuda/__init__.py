"""The back end for NVIDIA GPUs: PTX from the kernel language, and a plan that Python launches."""
