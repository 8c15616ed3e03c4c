"""Execution providers, of which plait has one."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from plait.errors import ArgumentError
from plait.ir.graph import quoted
from plait.onnxruntime.options import as_list

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU]


def get_all_providers() -> list[str]:
    """Only the CPU's."""
    return [CPU]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"


def check_providers(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> None:
    """Takes names and (name, options) pairs. Like onnxruntime, it warns of those that it lacks, and goes on."""
    providers, options = as_list(providers), as_list(options)
    if options and providers and len(options) != len(providers):
        raise ArgumentError(f"provider_options needs {len(providers)} entries, like providers, but got {len(options)}.")
    for provider in providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != CPU:
                    warnings.warn(f"the provider {quoted(name)} is not available; using {CPU}.", stacklevel=3)
            case _:
                raise ArgumentError(f"a provider is a name or a (name, options) pair, but got {provider!r}.")
