"""Decoding images, which Pillow does."""

import io
from functools import partial
from importlib.util import find_spec

import numpy as np

from plait import ops
from plait.errors import DTypeError, UnsupportedError
from plait.formats.source.arguments import chosen
from plait.formats.source.converters import converts
from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops import Tensor

# Only the standard's: Pillow hands some others to outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@converts("ImageDecoder")
def decode(stream: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    chosen("ImageDecoder", "pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    if stream.dtype != dtypes.uint8:
        raise ops.complain("ImageDecoder", "bytes", stream.type, kind=DTypeError)
    if find_spec("PIL") is None:
        raise UnsupportedError("ImageDecoder needs the package pillow: pip install 'plait[operators]'.")
    channels = 1 if pixel_format == "Grayscale" else 3
    # A header can promise what the rest does not hold, so even the size takes a whole decoding.
    (size,) = ops.callback(_size, [TensorType(dtypes.int64, (2,))], [stream])
    shape = (ops.as_size(size[0], "height"), ops.as_size(size[1], "width"), channels)
    (pixels,) = ops.callback(partial(_pixels, channels), [TensorType(dtypes.uint8, shape)], [stream])
    return ops.flip(pixels, 2) if pixel_format == "BGR" else pixels


def _size(stream: Array) -> list[tuple[int, ...]]:
    return [_pixels(1, stream)[0].shape[:2]]


def _pixels(channels: int, stream: Array) -> list[Array]:
    """What cannot be decoded is an empty image, as the standard has it."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            return [np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return [np.empty((0, 0, channels), np.uint8)]
