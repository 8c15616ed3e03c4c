"""What onnxruntime sets or tells for a whole process."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from plait.onnxruntime.providers import OrtArenaCfg, OrtMemoryInfo, require_cpu

#: Programs compare this with a least version of onnxruntime, so it is that of the API and not plait's own.
VERSION = "1.32.0"


@dataclass
class _Process:
    #: For sessions that do not `use_per_session_threads`. 0 is one for each core.
    threads: int = 0
    is_seeded: bool = False


process = _Process()


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The first is the number of threads of later sessions whose `use_per_session_threads` is off."""
    process.threads = intra_op_num_threads


def set_seed(seed: int) -> None:
    """Later sessions refuse a model that would need it: one with a random operator that has no seed of its own."""
    process.is_seeded = True


def get_version_string() -> str:
    """That of the API followed."""
    return VERSION


def get_build_info() -> str:
    """Says that this is plait."""
    from importlib.metadata import version  # Slow to import.

    return f"ORT Build Info: plait {version('plait')}, standing in for onnxruntime {VERSION}"


def print_debug_info() -> None:
    """Prints the versions and the platform."""
    print(f"{get_build_info()}\nplatform: {platform.platform()}")


def has_collective_ops() -> bool:
    return False


def enable_telemetry_events() -> None:
    """Has no effect: plait has no telemetry."""


def disable_telemetry_events() -> None:
    """Has no effect: plait has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: plait reports through exceptions and Python's warnings alone."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect either."""


def set_default_logger_callback(callback: Callable[..., None] | None, severity: int = 2) -> None:
    """The callback is never called, since a session logs nothing."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect, as in onnxruntime's build for the CPU."""


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """Sessions share no arena, which changes no result."""
    require_cpu(memory_info._device)


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, options: Mapping[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    create_and_register_allocator(memory_info, arena_cfg)
