"""The names of onnxruntime's native module. Where it wraps a class of these in Python, plait has one for both."""

from plait.onnxruntime.descriptions import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from plait.onnxruntime.enums import (
    ArenaExtendStrategy, ExecutionMode, ExecutionOrder, GraphOptimizationLevel, ModelPackageWriteMode, OrtAllocatorType,
    OrtCompileApiFlags, OrtCompiledModelCompatibility, OrtDeviceEpIncompatibilityReason, OrtDeviceMemoryType,
    OrtDeviceVendorId, OrtExecutionProviderDevicePolicy, OrtHardwareDeviceType, OrtMemoryInfoDeviceType, OrtMemType,
    OrtSparseFormat,
)  # fmt: skip
from plait.onnxruntime.environment import (
    create_and_register_allocator, create_and_register_allocator_v2, disable_telemetry_events, enable_telemetry_events,
    get_build_info, get_version_string, has_collective_ops, preload_dlls, print_debug_info, set_default_logger_callback,
    set_default_logger_severity, set_default_logger_verbosity, set_global_thread_pool_sizes, set_seed,
)  # fmt: skip
from plait.onnxruntime.errors import (
    DeviceReset, EngineError, EPFail, Fail, InvalidArgument, InvalidGraph, InvalidProtobuf, ModelLoadCanceled,
    ModelLoaded, ModelRequiresCompilation, NoModel, NoSuchFile, NotFound, NotImplemented, RuntimeException,
)  # fmt: skip
from plait.onnxruntime.options import RunOptions, SessionOptions
from plait.onnxruntime.providers import (
    OrtArenaCfg, OrtDevice, OrtEpDevice, OrtHardwareDevice, OrtMemoryInfo, get_all_providers, get_available_providers,
    get_device, get_ep_devices, get_hardware_devices,
)  # fmt: skip
from plait.onnxruntime.refused import refused_attribute as __getattr__
from plait.onnxruntime.session import InferenceSession
from plait.onnxruntime.values import OrtValue, OrtValueVector, copy_tensors

kNextPowerOfTwo, kSameAsRequested = ArenaExtendStrategy
get_default_session_options = SessionOptions
