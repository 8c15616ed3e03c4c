"""The `plait` command, written on the public API alone."""

from plait.cli.app import main

__all__ = ["main"]
