"""Random numbers as pure functions of a key. Use a key once, and `split` it for more."""

from plait.random.continuous import exponential, lognormal, normal, uniform
from plait.random.default import get_state, seed, set_state
from plait.random.discrete import bernoulli, categorical, integers, permutation
from plait.random.keys import fold_in, key, split
from plait.random.rejection import gamma

__all__ = [
    "bernoulli", "categorical", "exponential", "fold_in", "gamma", "get_state", "integers", "key", "lognormal",
    "normal", "permutation", "seed", "set_state", "split", "uniform",
]  # fmt: skip
