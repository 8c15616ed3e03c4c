"""Streaming: from a graph of a whole signal to one that takes it a few chunks at a time, and carries state.

Each value has a rate and a delay. A step computes that many of its frames, that far behind the input, so every
frame is computed once and all sizes are fixed. The frames that fall before the start of a signal or past its end
are computed like any others; padding masks them by their positions, and the caller drops them from the outputs.
"""
