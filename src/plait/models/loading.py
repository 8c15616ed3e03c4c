"""`load`: from `config.json` and safetensors to a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import plait
from plait import nn
from plait.models.base import Pretrained, Weights
from plait.models.bert import Bert, BertClassifier, MaskedBert
from plait.models.compression import Int4, Int8, compress
from plait.models.config import Config
from plait.models.folders import Source, find_folder, find_weights, read_json
from plait.models.gpt2 import GPT2
from plait.models.llama import Llama
from plait.models.phi import Phi
from plait.models.resnet import ResNet
from plait.models.vit import ViT
from plait.nn.weights import match_weights, open_weights

#: By `model_type`, and then by the entry of `architectures`.
ARCHITECTURES: dict[str, dict[str, Callable[[Config], Pretrained]]] = {
    "bert": {"BertModel": Bert, "BertForMaskedLM": MaskedBert, "BertForSequenceClassification": BertClassifier},
    "gemma": {"GemmaForCausalLM": Llama},
    "gpt2": {"GPT2LMHeadModel": GPT2},
    "llama": {"LlamaForCausalLM": Llama},
    "mistral": {"MistralForCausalLM": Llama},
    "phi": {"PhiForCausalLM": Phi},
    "phi3": {"Phi3ForCausalLM": Llama},
    "qwen2": {"Qwen2ForCausalLM": Llama},
    "resnet": {"ResNetForImageClassification": ResNet},
    "vit": {"ViTForImageClassification": ViT},
}
# They say how the files were made, or are meant for other programs.
_NOTES = (
    "_attn_implementation_autoset", "_name_or_path", "auto_map", "bos_token_id", "dtype", "gradient_checkpointing",
    "initializer_range", "output_past", "pad_token_id", "task_specific_params", "torch_dtype", "transformers.js_config",
    "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache",
)  # fmt: skip
_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS: dict[str, type[Int8 | Int4]] = {"int8": Int8, "int4": Int4}


def load(
    source: Source, *, weights: str | None = None, settings: Mapping[str, Any] | None = None, mmap: bool = False
) -> Any:
    """The model in a folder, or in a repository of the hub such as "owner/name", in eval mode.

    The weights keep their type, unless `weights` names another: "float32", "bfloat16", "float16", "int8" or "int4".
    `settings` replace those of `config.json`, and None removes one. With `mmap`, weights that keep their type stay
    in their files, which must not then be written into.

    Kernels read 16-bit weights directly. "int8" has a scale for each row. "int4" has blocks of 32, each with the
    float16 scale of least squared error, and keeps embeddings and the output layer in int8. Both apply to linear layers
    and embeddings, and are made a few rows at a time while loading.
    """
    if weights not in (None, *_FLOATS, *_INTEGERS):
        raise plait.ArgumentError(f"weights must be one of {', '.join([*_FLOATS, *_INTEGERS])}, but got {weights!r}.")
    if not isinstance(settings, Mapping | None):
        raise plait.ArgumentError(f"settings is a dict of names in config.json, but got {settings!r:.80}.")
    # The model is built first, so that one that is refused costs no long download.
    with nn.init.skipped():
        model = build(_settings(find_folder(source, "config.json", "generation_config.json")) | dict(settings or {}))
    with open_weights(find_weights(source), mmap=mmap and weights not in _INTEGERS) as stored:
        arrays = model.adapt(stored)
        _set_types(model, arrays, weights if weights in _FLOATS else None)
        sources = match_weights(model, arrays)
        if weights in _INTEGERS:
            compress(model, _INTEGERS[weights], sources)
        for variable in model.variables().values():
            if variable in sources:
                array = np.asarray(sources[variable]).astype(variable.dtype, copy=False)
                variable.value = plait.asarray(array, copy=False)
    return model.eval()


def build(settings: Mapping[str, Any]) -> Pretrained:
    """A model with random weights."""
    config = Config(settings)
    heads = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    (name,) = config.choice("architectures", [[name] for name in heads], [next(iter(heads))])
    model = heads[name](config)
    config.skip(*_NOTES)
    config.refuse_unread()
    return model


def _settings(folder: Path) -> dict[str, Any]:
    """A chat model's tokens that end a turn may be listed only with its settings for generation."""
    stop = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    return read_json(folder / "config.json") | ({} if stop is None else {"eos_token_id": stop})


def _set_types(model: nn.Module, arrays: Weights, dtype: str | None) -> None:
    """Gives each parameter `dtype`, or else the type in which it is stored. Those that are shared stay so."""
    retyped = {
        old: plait.Parameter(nn.init.zeros(old.shape, dtype=dtype or arrays[name].dtype))
        for name, old in model.parameters().items()
        if name in arrays and plait.isdtype(arrays[name].dtype, "real floating")
    }
    for module in model.modules().values():
        for name, old in vars(module).items():
            if isinstance(old, plait.Parameter):
                setattr(module, name, retyped.get(old, old))
