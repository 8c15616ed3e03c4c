"""Trains an LSTM to predict the next character of a text, and lets it write.

Without a file, the text is the language reference that comes with Python, by the Python Software Foundation.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import plait
from plait import Tensor, nn

WIDTH, CONTEXT, BATCH_SIZE, TEMPERATURE = 256, 64, 32, 0.6


class Writer(nn.Module):
    def __init__(self, letters: int) -> None:
        self.embedding = nn.Embedding(letters, 32)
        self.lstm = nn.LSTM(32, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, letters)

    def forward(
        self, codes: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        features, state = self.lstm(self.embedding(codes), state)
        return self.head(features), state


def loss(net: Writer, passages: Tensor) -> Tensor:
    scores, _ = net(passages[:, :-1])
    return nn.cross_entropy(scores.mT, passages[:, 1:])


@plait.jit
def write(net: Writer, prompt: Tensor, key: Tensor, length: int) -> Tensor:
    """The whole loop is one native call."""

    def draw(carry: tuple[Tensor, tuple[Tensor, Tensor]], key: Tensor) -> tuple[object, Tensor]:
        scores, state = carry
        code = plait.random.categorical(key, scores[0, -1] / TEMPERATURE)
        return net(code[None, None], state), code

    scores, state = net(prompt[None])
    return plait.scan(draw, (scores[:, -1:], state), plait.random.split(key, length))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    # Several topics of the reference repeat one another, which would leak into the held-out part.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    text = options.text.read_text("utf-8") if options.text else "\n\n".join(paragraphs)
    letters, codes, counts = np.unique(list(map(ord, text)), return_inverse=True, return_counts=True)
    passages = codes[: len(codes) - len(codes) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    if len(passages) < 10:
        parser.error(f"the text needs at least {10 * (CONTEXT + 1)} characters")
    training, held_out = np.split(passages, [len(passages) * 9 // 10])

    net, data = Writer(len(letters)), plait.data.batches(training, BATCH_SIZE, shuffle=True)
    opt = plait.optim.AdamW(1e-2, clip_norm=1, schedule=plait.optim.CosineAnnealingLR(options.epochs * len(data)))
    history = plait.fit(
        net, loss, opt, data, epochs=options.epochs, validation=plait.data.batches(held_out, BATCH_SIZE)
    )

    bits, by_frequency = history.epochs["val_loss"][-1] / math.log(2), -np.log2(counts / len(codes))[held_out].mean()
    print(f"Held-out text costs {bits:.2f} bits a character, against {by_frequency:.2f} from letter frequencies.\n")
    print("".join(map(chr, letters[np.asarray(write(net, codes[:CONTEXT], plait.random.key(0), 400))])))


if __name__ == "__main__":
    main()
