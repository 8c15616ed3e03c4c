"""The transforms of Python functions: `jit`, derivatives, `vmap` and control flow."""
