"""The mathematics of common layers, written once for `nn` and every reader. Checking arguments is left to those."""
