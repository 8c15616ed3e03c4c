"""The `plait` command."""

from plait.cli.app import main

__all__ = ["main"]
