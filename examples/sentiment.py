"""Fine-tunes MiniLM's ONNX file to tell praise from complaint, saves it, and tests the new file in onnxruntime.

The sentences are from Amazon reviews collected by Minqing Hu and Bing Liu. People rated them for C. J. Hutto and Eric
Gilbert, "VADER: A parsimonious rule-based model for sentiment analysis of social media text" (ICWSM 2014). They come
with the source package of vaderSentiment, which pip fetches once, and does not install.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from platformdirs import user_cache_path
from tokenizers import Tokenizer

import plait
from plait import nn, optim

REPOSITORY, PACKAGE, RATINGS = "Xenova/all-MiniLM-L6-v2", "vaderSentiment", "amazonReviewSnippets_GroundTruth.txt"
BATCH_SIZE, EPOCHS, HEAD_EPOCHS = 16, 2, 30

#: A sentence's tokens, and 1 for praise or 0 for a complaint.
Example = tuple[list[int], int]
#: Padded tokens, their mask, and the labels.
Batch = tuple[NDArray[np.int64], ...]


class Classifier(nn.Module):
    def __init__(self, encoder: plait.Model) -> None:
        (hidden,) = encoder.outputs.values()
        self.encoder, self.head = encoder, nn.Linear(hidden.shape[-1], 2)

    def embed(self, ids: plait.Tensor, mask: plait.Tensor) -> plait.Tensor:
        """The mean over a sentence's tokens."""
        hidden, counted = self.encoder(ids, mask, ids * 0), mask.astype(plait.float32)[..., None]
        return plait.sum(hidden * counted, axis=1) / plait.sum(counted, axis=1)

    def forward(self, ids: plait.Tensor, mask: plait.Tensor) -> plait.Tensor:
        return self.head(self.embed(ids, mask))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a file with an id, a rating and a sentence on each line, by tabs")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("-o", "--output", default="sentiment.onnx")
    options = parser.parse_args()

    examples = read_examples(options.data or fetched())
    training, held_out = examples[: len(examples) * 4 // 5], examples[len(examples) * 4 // 5 :]
    net = Classifier(plait.load(f"hf://{REPOSITORY}/onnx/model.onnx"))
    before, after = compare(net, training, held_out, options.output, options.epochs, options.threads)
    print(f"Of {len(held_out)} held-out sentences, in onnxruntime:")
    print(f"  {before:.1%} are right with a head on the frozen embeddings,")
    print(f"  {after:.1%} after fine-tuning. The model is in {options.output}.")


def compare(
    net: Classifier, training: list[Example], held_out: list[Example], path: str, epochs: int, threads: int | None
) -> tuple[float, float]:
    """The accuracy of the saved file when only the head is trained, and when the upper layers are too."""
    batches, tokens = by_length(training), plait.spec("int64", "batch", "tokens")
    # The traced model shares the network's weights, and saves them as they are at the time.
    model = plait.trace(net, input_ids=tokens, attention_mask=tokens, outputs=["scores"])
    train_head(net, batches, threads)
    model.save(path)
    before = accuracy(path, held_out, threads)
    fine_tune(net, batches, epochs, threads)
    model.save(path)
    return before, accuracy(path, held_out, threads)


def loss(net: nn.Module, *batch: plait.Tensor) -> plait.Tensor:
    *inputs, labels = batch
    return nn.cross_entropy(net(*inputs), labels)


def train_head(net: Classifier, batches: list[Batch], threads: int | None) -> None:
    embed = plait.jit(net.embed, threads=threads, dynamic=True)
    embeddings = np.concatenate([embed(ids, mask) for ids, mask, _ in batches])
    data = plait.data.batches((embeddings, np.concatenate([labels for *_, labels in batches])), 64, shuffle=True)
    opt = optim.AdamW(1e-2, schedule=optim.CosineAnnealingLR(HEAD_EPOCHS * len(data)))
    plait.fit(net.head, loss, opt, data, epochs=HEAD_EPOCHS, threads=threads, progress=False)


def fine_tune(net: Classifier, batches: list[Batch], epochs: int, threads: int | None) -> None:
    # The file calls its matrices "onnx::MatMul_787" and so on, so these patterns go by the nodes that use them.
    net.freeze("/embeddings/*", "/encoder/layer.[01]/*")
    steps = epochs * len(batches)
    rise, fall = optim.LinearLR(0.01, 1, steps // 10 + 1), optim.LinearLR(1, 0, steps - steps // 10)
    opt = optim.AdamW(1e-4, schedule=optim.SequentialLR([rise, fall], [steps // 10 + 1]))
    data = plait.data.batches(batches, 1, shuffle=True, collate=itemgetter(0))
    plait.fit(net, loss, opt, data, epochs=epochs, threads=threads)


def accuracy(path: str, examples: list[Example], threads: int | None) -> float:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads or 0
    session, right = onnxruntime.InferenceSession(path, settings), 0
    for ids, mask, labels in by_length(examples):
        (scores,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        right += int(np.sum(scores.argmax(axis=1) == labels))
    return right / len(examples)


def by_length(examples: list[Example]) -> list[Batch]:
    """Sentences of like length share a batch, so that little of it is padding."""
    rows = [(ids, [1] * len(ids), label) for ids, label in sorted(examples, key=lambda example: len(example[0]))]
    return [plait.data.collate(rows[start : start + BATCH_SIZE], pad=0) for start in range(0, len(rows), BATCH_SIZE)]


def read_examples(path: Path) -> list[Example]:
    """In random order, and without the neutral ones: ratings go from -4 to 4, and 1 means "slightly positive"."""
    rows = [line.split("\t", 2) for line in path.read_text("utf-8", "replace").splitlines()]
    rated = {sentence: float(rating) for _, rating, sentence in rows if abs(float(rating)) >= 1}
    definition = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    tokenizer: Any = Tokenizer.from_str(json.dumps(definition | {"padding": None}))
    if hasattr(tokenizer, "compile"):  # From version 1.0.
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch(list(rated))
    examples = [(list(tokens.ids), int(rating > 0)) for tokens, rating in zip(encodings, rated.values(), strict=True)]
    return [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]


def fetched() -> Path:
    path = user_cache_path("plait-examples", ensure_exists=True) / RATINGS
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            options = ["--quiet", "--no-deps", f"--no-binary={PACKAGE}", "--dest", scratch]
            if subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}==3.3.2"]).returncode:
                sys.exit(f"Cannot fetch {PACKAGE}. Give its {RATINGS} with --data.")
            with (
                tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as package,
                tarfile.open(fileobj=member(package, "hutto_ICWSM_2014.tar.gz")) as resources,
            ):
                Path(scratch, RATINGS).write_bytes(member(resources, RATINGS).read())
            Path(scratch, RATINGS).replace(path)
    return path


def member(archive: tarfile.TarFile, name: str) -> Any:
    return archive.extractfile(next(item for item in archive if Path(item.name).name == name))


if __name__ == "__main__":
    main()
