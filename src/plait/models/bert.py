"""BERT, bare or with a head that fills in masked tokens or classifies a text."""

from typing import Any, ClassVar

import plait
from plait import Tensor, nn
from plait.models.base import Pretrained, activation, label_names, widened
from plait.models.config import Config
from plait.models.encoder import LAYER_RENAMES, EncoderLayer, hidden_dropout, layer_norm
from plait.models.language import token_ids


class Bert(Pretrained):
    """From token ids [batch, tokens] to a vector for each. `attention_mask` is 0 at padding."""

    _SHARED: ClassVar[dict[str, str | None]] = {
        r"^bert\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"\.position_ids$": None,
        r"^embeddings\.LayerNorm\.": "norm.",
        r"^embeddings\.": "",
        **LAYER_RENAMES,
    }
    RENAMES: ClassVar = _SHARED | {r"^pooler\.": None}

    def __init__(self, config: Config) -> None:
        config.only(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        config.skip("eos_token_id", "tie_word_embeddings", "classifier_dropout")
        width = config.size("hidden_size")
        self.word_embeddings = nn.Embedding(config.size("vocab_size"), width)
        self.position_embeddings = nn.Embedding(config.size("max_position_embeddings"), width)
        self.token_type_embeddings = nn.Embedding(config.size("type_vocab_size", 2), width)
        self.norm, self.dropout = layer_norm(config), hidden_dropout(config)
        self.layers = [EncoderLayer(config, norm_first=False) for _ in range(config.size("num_hidden_layers"))]

    def features(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Tensor:
        ids = token_ids(input_ids)
        x = widened(self.word_embeddings(ids)) + self.position_embeddings(plait.arange(ids.shape[1]))
        x = self.dropout(self.norm(x + self.token_type_embeddings(0 if token_type_ids is None else token_type_ids)))
        visible = None if attention_mask is None else plait.astype(attention_mask, plait.bool)[:, None, None, :]
        for layer in self.layers:
            x = layer(x, visible)
        return x

    def forward(self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Tensor:
        return self.head(self.features(input_ids, attention_mask, token_type_ids))

    def head(self, features: Tensor) -> Tensor:
        return features


class MaskedBert(Bert):
    """Gives the logits of the token at each place, [batch, tokens, vocabulary]."""

    RENAMES: ClassVar = Bert.RENAMES | {
        r"^cls\.(seq_relationship|predictions\.decoder)\.": None,
        r"^cls\.predictions\.bias": "decoder.bias",
        r"^cls\.predictions\.": "",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.only(tie_word_embeddings=True)
        width, act = config.size("hidden_size"), activation(config, "hidden_act", "gelu")
        self.transform = nn.Sequential({"dense": nn.Linear(width, width), "act": act, "LayerNorm": layer_norm(config)})
        self.decoder = nn.Linear(width, config.size("vocab_size"))
        self.decoder.weight = self.word_embeddings.weight

    def head(self, features: Tensor) -> Tensor:
        return self.decoder(self.transform(features))


class BertClassifier(Bert):
    """Gives the logits of each text's `labels`, from the vector of its first token."""

    RENAMES: ClassVar = Bert._SHARED | {r"^pooler\.dense\.": "pooler."}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.skip("finetuning_task", "sbert_ce_default_activation_function")
        width, self.labels = config.size("hidden_size"), label_names(config)
        self.pooler, self.classifier = nn.Linear(width, width), nn.Linear(width, len(self.labels))
        self.classifier_dropout = nn.Dropout(config.probability("classifier_dropout", self.dropout.p))

    def head(self, features: Tensor) -> Tensor:
        return self.classifier(self.classifier_dropout(plait.tanh(self.pooler(features[:, 0]))))
