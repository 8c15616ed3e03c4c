"""The names that plait refuses. Each can be imported, subclassed and used in an annotation, and raises when called."""

from functools import cache
from typing import Any, NoReturn

from plait.onnxruntime.errors import refusal

_NAMES_BY_REASON = {
    "sparse inputs are not read. Pass dense arrays.": (
        "SparseTensor SparseBlockSparseView SparseCooView SparseCsrView"
    ),
    "adapter files are not read. Feed the adapter's weights as inputs, or use plait.nn.lora.": (
        "AdapterFormat LoraAdapter"
    ),
    "it writes no EPContext models. Native code is cached by itself, and plait.export makes a library of it.": (
        "ModelCompiler OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo "
        "get_compatibility_info_from_model get_compatibility_info_from_model_bytes "
        "get_model_compatibility_for_ep_devices"
    ),
    "model packages are not read. Open the ONNX file in one.": (
        "ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions"
    ),
    "its one provider is the CPU's.": (
        "OrtSyncStream get_hardware_device_ep_incompatibility_details register_execution_provider_library "
        "unregister_execution_provider_library"
    ),
    "it is internal to onnxruntime. Use InferenceSession and its io_binding.": (
        "SessionIOBinding SessionObjectInitializer get_session_initializer"
    ),
    "it has none of onnxruntime's kernels. Its manual lists its own operators.": (
        "get_all_operator_schema get_all_opkernel_def get_registered_ep_kernel_defs opkernel schemadef"
    ),
    "it has none of onnxruntime's quantisers. Use plait.quantize.": (
        "pack_fp4_weights_for_cuda_moe_gemm quantize_matmul_2bits quantize_matmul_4bits quantize_matmul_8bits "
        "quantize_matmul_bnb4 quantize_qdq_matmul_2bits quantize_qdq_matmul_4bits"
    ),
}
REASONS = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}


class _Refused(type):
    _reason: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(cls.__name__, cls._reason)

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return refused(f"{cls.__name__}.{name}", cls._reason)


@cache
def refused(name: str, reason: str) -> type:
    return _Refused(name, (), {"_reason": reason})


def refused_attribute(name: str) -> Any:
    """A module's `__getattr__`."""
    if name not in REASONS:
        raise AttributeError(f"plait's stand-in for onnxruntime has no attribute {name!r}")
    return refused(name, REASONS[name])
