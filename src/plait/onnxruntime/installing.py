"""`install`: makes `import onnxruntime` give the stand-in, in packages that know nothing of plait.

onnxruntime's tools, such as its quantiser, are plain Python over its API. If it is installed they are taken from there,
and run their sessions on plait. Otherwise they can be imported, and refuse when they are used.
"""

import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from plait.errors import UnsupportedError
from plait.onnxruntime import type_helper
from plait.onnxruntime.environment import VERSION
from plait.onnxruntime.refused import refused

_NAME = "onnxruntime"
_FOLDER = Path(__file__).parent
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")


def install() -> None:
    present = sys.modules.get(_NAME)
    if present is not None and Path(getattr(present, "__file__", None) or "").parent != _FOLDER:
        raise UnsupportedError(
            "onnxruntime is imported already, and whatever imported it would go on using it.\n"
            "  Call plait.onnxruntime.install() before those imports."
        )
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.modules.pop(_NAME, None)
        sys.meta_path.insert(0, _Finder())


class _Finder(DistributionFinder, Loader):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = fullname.partition(".")
        if package != _NAME:
            return None
        if not inner:
            # That file and those of `capi` only gather names, so a second module of each has the very same classes.
            return spec_from_file_location(_NAME, _FOLDER / "__init__.py")
        if inner.partition(".")[0] not in _TOOLS:
            return None
        real = PathFinder.find_spec(_NAME)
        if real and real.origin and real.submodule_search_locations:
            return PathFinder.find_spec(fullname, real.submodule_search_locations if inner in _TOOLS else path)
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> type:
            if name.startswith("__"):
                raise AttributeError(name)
            if name == "TypeHelper":  # Inference needs this one.
                return type_helper.TypeHelper
            return refused(f"{module.__name__}.{name}", "it is one of onnxruntime's tools. Install that for it.")

        vars(module)["__getattr__"] = attribute

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        """Packages check for onnxruntime by its metadata. A list of all distributions should have it only once."""
        if context and context.name:
            return [_Metadata()] if context.name.lower() == _NAME else []
        is_listed = any(MetadataPathFinder.find_distributions(DistributionFinder.Context(name=_NAME)))
        return [] if is_listed else [_Metadata()]


class _Metadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        about = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: plait's stand-in\n"
        return {"METADATA": about, "top_level.txt": _NAME}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(_FOLDER.parent, path)
