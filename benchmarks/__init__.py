"""Real models, run by plait and by its peers."""


class BenchmarkError(Exception):
    """A step failed for a reason that the message explains."""
