"""Modules, and the functions of neural networks: channels first, with PyTorch's names for arguments."""

from plait.nn.activations import (
    gelu,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from plait.nn.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from plait.nn.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from plait.state.module import Module

__all__ = [
    "Module", "avg_pool1d", "avg_pool2d", "avg_pool3d", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "gelu", "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool1d",
    "max_pool2d", "max_pool3d", "relu", "sigmoid", "silu", "softmax", "softplus",
]  # fmt: skip
