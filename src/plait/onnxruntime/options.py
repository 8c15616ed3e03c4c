"""Settings. One that cannot change results is only remembered; any other is honoured or refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from plait.errors import ArgumentError
from plait.ir.graph import quoted
from plait.onnxruntime.enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
)
from plait.onnxruntime.errors import InvalidArgument, also, misuse, refusal
from plait.onnxruntime.providers import CPU, OrtEpDevice
from plait.onnxruntime.refused import refused_attribute
from plait.onnxruntime.values import OrtValue
from plait.runtime.cancellation import Cancellation

# The entries that would change what a session takes, gives or writes, each with the values that change nothing.
# Those that merely allow an approximation, such as of GELU or of denormal numbers, need no refusal.
_REFUSED_ENTRIES = {
    "ep.context_enable": (("0",), "it writes no EPContext models."),
    "session.disable_cpu_ep_fallback": (("0",), "its one provider is the CPU's."),
    "session.gqa_value_layout": (("BNSH",), "it lays out a KV cache as the model declares."),
    "session.load_model_format": (("", "ONNX"), "it does not read the ORT format."),
    "session.save_model_format": (("", "ONNX"), "it does not write the ORT format."),
}


@dataclass(eq=False)
class SessionOptions:
    """Threads, overridden sizes, initializers, `optimized_model_filepath` and `enable_profiling` have an effect."""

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
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True

    def __post_init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._denoted_sizes: dict[str, int] = {}
        self._initializers: dict[str, OrtValue] = {}
        self._external_initializers: dict[str, OrtValue] = {}
        self._files: dict[str, memoryview] = {}
        self._has_providers = self._is_cancelled = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """In place of the model's, if it has one of that name. A session copies it when it is made."""
        _add(self._initializers, [name], [value])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """In place of the model's, whose files are then not read."""
        _add(self._external_initializers, names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """The contents of the files of external data, by the names that the model has for them."""
        if not len(names) == len(buffers) == len(lengths):
            raise misuse("each file needs a name, a buffer and a length.")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name.removeprefix("./")] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Refused."""
        raise refusal("register_custom_ops_library", "define the operators with plait.register_operator.")

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """A session that is being made looks at it before loading, before compiling and at the end."""
        self._is_cancelled = cancel

    def add_provider(self, provider: str, options: Mapping[str, str]) -> None:
        """Refuses any but the CPU's."""
        if provider != CPU:
            raise refusal(f"the provider {quoted(provider)}", f"it has only {CPU}.")
        self._has_providers = True

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy leads to the one provider."""
        self._has_providers = True

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Any]) -> None:
        """It is never called, since there is nothing to choose."""
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_ep_context_data_read_func(self, read_func: Callable[..., None], max_data_size: int) -> None:
        """It is never called: a model with an EPContext node is refused."""

    def clear_ep_context_data_read_func(self) -> None:
        """Has no effect."""

    def _require_supported(self) -> None:
        for key, (harmless, reason) in _REFUSED_ENTRIES.items():
            if (value := self._entries.get(key, harmless[0])) not in harmless:
                raise refusal(f"the entry {key}={value}", reason)
        if str(self.optimized_model_filepath).endswith(".ort") and not self._entries.get("session.save_model_format"):
            raise refusal('an optimized_model_filepath that ends in ".ort"', "it does not write the ORT format.")


@dataclass(eq=False)
class RunOptions:
    """Only `terminate` has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def __post_init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._cancellation = Cancellation()

    @property
    def terminate(self) -> bool:
        """While it is true, every run with these options raises `CancelledError`, also one that has begun."""
        return self._cancellation.is_cancelled

    @terminate.setter
    def terminate(self, value: bool) -> None:
        (self._cancellation.cancel if value else self._cancellation.reset)()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        """Refused."""
        refused_attribute("LoraAdapter")()


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise misuse(f"the options have no entry {quoted(key)}.")
    return entries[key]


def _add(initializers: dict[str, OrtValue], names: Sequence[str], values: Sequence[OrtValue]) -> None:
    if len(names) != len(values) or not all(isinstance(value, OrtValue) and value.is_tensor() for value in values):
        raise misuse("each initializer needs a name, and an OrtValue that is a tensor.")
    if twice := initializers.keys() & names:
        raise also(ArgumentError(f"the initializer {quoted(twice.pop())} is added already."), InvalidArgument)
    initializers.update(zip(names, values, strict=True))
