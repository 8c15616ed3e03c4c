"""Mutable state: variables, and modules that hold them."""
