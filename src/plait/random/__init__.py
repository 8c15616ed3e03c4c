"""Random numbers as pure functions of a key. Use a key once, and `split` it for more."""

from plait.random.continuous import exponential, lognormal, normal, uniform
from plait.random.discrete import bernoulli, categorical, integers, permutation
from plait.random.keys import fold_in, key, split
from plait.random.rejection import gamma

__all__ = [
    "bernoulli", "categorical", "exponential", "fold_in", "gamma", "integers", "key", "lognormal", "normal",
    "permutation", "split", "uniform",
]  # fmt: skip
