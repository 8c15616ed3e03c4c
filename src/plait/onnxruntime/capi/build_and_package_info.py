"""As in a build for the CPU, there is no `cuda_version`."""

from plait.onnxruntime.environment import VERSION

package_name = "onnxruntime"
__version__ = VERSION
