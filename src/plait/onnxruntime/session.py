"""`InferenceSession`: a model, loaded and compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.errors import ArgumentError, DTypeError
from plait.ir.dtypes import Array
from plait.ir.graph import quoted
from plait.model.inputs import Port
from plait.model.loading import load
from plait.onnxruntime.descriptions import ModelMetadata, NodeArg, model_metadata, node_arg
from plait.onnxruntime.options import RunOptions, SessionOptions, as_list
from plait.onnxruntime.providers import CPU, check_providers


class InferenceSession:
    """Compiles when it is made, and may be run from several threads at once."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise DTypeError(f"sess_options must be a SessionOptions, but got a {type(sess_options).__name__}.")
        check_providers(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        model = load(path_or_bytes)
        # onnxruntime passes over a label that the model does not have.
        labels = {n for name in model.inputs for n in model._metadata.shapes[name] or () if isinstance(n, str)}
        if sizes := {quoted(label)[1:-1]: size for label, size in options._sizes.items() if label in labels}:
            del model  # Or its weights would be held twice.
            model = load(path_or_bytes, sizes=sizes)
        if options.optimized_model_filepath:
            model.save(options.optimized_model_filepath)
        self._model, self._compiled = model, model.compile(threads=options.intra_op_num_threads or None)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The outputs that are named, or else all of them."""
        names = as_list(output_names)
        for name in names:
            if not isinstance(name, str) or name not in self._model.outputs:
                known = ", ".join(map(quoted, self._model.outputs))
                raise ArgumentError(f"there is no output {quoted(str(name))}. The model has {known}.")
        results = self._compiled.run(input_feed)
        return [results[name] for name in names or results]

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self._model._variants.declared)

    def get_outputs(self) -> list[NodeArg]:
        return self._described(self._model.outputs)

    def _described(self, ports: Mapping[str, Port]) -> list[NodeArg]:
        return [node_arg(name, port, self._model._metadata.shapes[name]) for name, port in ports.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._model._metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect: with one provider, there is nothing to fall back on."""

    enable_fallback = disable_fallback
