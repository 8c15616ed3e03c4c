"""The CPU back end: choice of layout, kernels, the driver that launches them, and the thread pool."""
