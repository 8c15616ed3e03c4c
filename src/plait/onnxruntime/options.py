"""Settings. Most tune parts of onnxruntime that plait does not have, and are only remembered."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from plait.errors import ArgumentError
from plait.ir.graph import quoted


class GraphOptimizationLevel(IntEnum):
    """plait optimises alike at every level."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """plait runs alike in both."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(eq=False)
class SessionOptions:
    """`intra_op_num_threads`, `optimized_model_filepath` and overridden sizes have an effect."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise ArgumentError(f"the options have no entry {quoted(key)}.")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size


@dataclass(eq=False)
class RunOptions:
    """Settings of a run's log, which are only remembered."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: plait reports through exceptions and Python's warnings alone."""


def as_list(given: Any) -> list[Any]:
    """An argument that lists things: None is none of them, and a name or any other single thing is one."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
