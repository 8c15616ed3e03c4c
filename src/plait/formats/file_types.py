"""Tells what a file is by its magic number, once it has failed to be what it was given as."""

import re
from enum import Enum
from typing import BinaryIO

from plait.ir.graph import quoted

_UNPACK = "Unpack it, and give the file inside."
_CONVERT = "Convert it first, or get the model in that format."
# Past tar's magic number, which lies furthest in.
_HEAD_BYTES = 512


class FileType(Enum):
    """What a user is told: what the file is, and the way out."""

    LFS_POINTER = "a Git LFS pointer", "Run `git lfs pull`."
    HTML = "an HTML page", "Download the raw file, not the page about it."
    ORT = "in onnxruntime's own .ort format", "Give the .onnx file that it was converted from."
    COMPILED = "a compiled file", 'Name it ".plait", and open it with plait.load_compiled.'
    TFLITE = "a TensorFlow Lite model", _CONVERT
    GGUF = "a GGUF file", _CONVERT
    HDF5 = "an HDF5 file, as Keras writes", _CONVERT
    SAFETENSORS = "a safetensors file", 'Name it ".safetensors", and read it with plait.nn.read_weights.'
    NPY = "an .npy file", 'It holds one array, and its name should end in ".npy".'
    NPZ = "an .npz file", 'It holds named arrays, and its name should end in ".npz".'
    PICKLE = "a PyTorch pickle or the like", "Export a model with torch.onnx.export, or save weights as safetensors."
    ZIP = "a zip archive", _UNPACK
    TAR = "a tar archive", _UNPACK
    GZIP = "compressed with gzip", _UNPACK
    BZIP2 = "compressed with bzip2", _UNPACK
    XZ = "compressed with xz", _UNPACK
    ZSTD = "compressed with zstd", _UNPACK
    SEVEN_ZIP = "a 7z archive", _UNPACK


# The first match counts. Safetensors begins with a length, which may spell a short magic number.
_MAGIC = {
    FileType.SAFETENSORS: rb'.{4}\0{4}\{\s*["}]',
    FileType.LFS_POINTER: rb"version https://git-lfs",
    FileType.HTML: rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)",
    FileType.ORT: rb".{4}ORTM",
    FileType.COMPILED: rb"\x89PLAIT",
    FileType.TFLITE: rb".{4}TFL3",
    FileType.GGUF: rb"GGUF",
    FileType.HDF5: rb"\x89HDF",
    FileType.NPY: rb"\x93NUMPY",
    FileType.ZIP: rb"PK(\x03\x04|\x05\x06)",
    FileType.TAR: rb".{257}ustar",
    FileType.GZIP: rb"\x1f\x8b",
    FileType.BZIP2: rb"BZh",
    FileType.XZ: rb"\xfd7zXZ",
    FileType.ZSTD: rb"\x28\xb5\x2f\xfd",
    FileType.SEVEN_ZIP: rb"7z\xbc\xaf",
    FileType.PICKLE: rb"\x80[\x02-\x05]",
}


def file_type(stream: BinaryIO) -> FileType | None:
    stream.seek(0)
    head = stream.read(_HEAD_BYTES)
    found = next((type for type, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)
    if found is not FileType.ZIP:
        return found
    # PyTorch and NumPy both write zip archives. In one that is cut off, only the first entry's name is left.
    names = _entry_names(stream)
    if any(name.endswith("/data.pkl") for name in names) or (not names and b"/data.pkl" in head):
        return FileType.PICKLE
    if any(name.lower().endswith(".npy") for name in names) or (not names and b".npy" in head):
        return FileType.ZIP if _model_among(names) else FileType.NPZ
    return FileType.ZIP


def mistaken_for(stream: BinaryIO, wanted: str = "", expected: FileType | None = None) -> str | None:
    """Such as "is a tar archive, not ONNX. Unpack it...". None if it is of no known type, or of the `expected` one."""
    found = file_type(stream)
    if found is None or found is expected:
        return None
    what, remedy = found.value
    if found is FileType.ZIP and (inside := _model_among(_entry_names(stream))):
        remedy = f"Unpack it, and give {quoted(inside)}."
    return f"is {what}, not {wanted}. {remedy}" if wanted else f"is {what}. {remedy}"


def _entry_names(stream: BinaryIO) -> list[str]:
    import zipfile  # Slow to import, and every start imports this module.

    try:
        with zipfile.ZipFile(stream) as archive:
            return archive.namelist()
    except Exception:  # zipfile raises many kinds for a damaged directory.
        return []


def _model_among(names: list[str]) -> str | None:
    return next((name for name in names if name.lower().endswith((".onnx", ".safetensors"))), None)
