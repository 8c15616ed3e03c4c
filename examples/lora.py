"""Teaches a small chat model to rewrite appointments in a fixed form, by training low-rank adapters.

python examples/lora.py [REPO_OR_FOLDER] [--steps N] [-o adapters.safetensors]
"""

import argparse
import calendar
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plait
from plait import models, nn

BATCH, HELD_OUT, IGNORED = 4, 20, -100
# No name in the test is seen in training.
TRAINING_NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Farid", "Grace", "Hugo", "Ivy", "Jon", "Kim", "Leo"]
TEST_NAMES = ["Maya", "Noah", "Olga", "Paul", "Rosa"]
WORDINGS = ["Meet {name} on {day} {month} {year}.", "{month} {day}, {year}: lunch with {name}"]

#: A prompt, and the answer to learn.
Example = tuple[list[int], str]


def appointments(tokenizer: models.Tokenizer, names: list[str], count: int) -> list[Example]:
    examples, chance = [], random.Random(count)
    for _ in range(count):
        name, year, month, day = map(chance.choice, (names, range(1990, 2040), range(1, 13), range(1, 29)))
        message = chance.choice(WORDINGS).format(name=name, year=year, month=calendar.month_name[month], day=day)
        chat = [{"role": "system", "content": "Diary"}, {"role": "user", "content": message}]
        examples.append((tokenizer.encode_chat(chat), f"{year}-{month:02}-{day:02} | {name}"))
    return examples


def as_arrays(examples: list[Example], tokenizer: models.Tokenizer, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids, padded at the end, and the token that should follow each. Only those of answers count."""
    pairs = [(prompt, [*tokenizer.encode(answer, add_special_tokens=False), stop]) for prompt, answer in examples]
    ids = np.zeros((len(pairs), max(len(prompt + answer) for prompt, answer in pairs)), np.int64)
    targets = np.full_like(ids, IGNORED)
    for row, (prompt, answer) in enumerate(pairs):
        ids[row, : len(prompt + answer)] = prompt + answer
        targets[row, len(prompt) : len(prompt + answer)] = answer
    return ids[:, :-1], targets[:, 1:]


def loss(model: nn.Module, ids: plait.Tensor, targets: plait.Tensor) -> plait.Tensor:
    logits = model(ids)
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1), ignore_index=IGNORED)


def examine(title: str, model: nn.Module, tokenizer: models.Tokenizer, examples: list[Example]) -> None:
    generator = models.Generator(model.eval(), context=128)
    answers = [tokenizer.decode(generator.generate(prompt, 16)) for prompt, _ in examples]
    right = sum(answer == wanted for answer, (_, wanted) in zip(answers, examples, strict=True))
    print(f"{title}: {right} of {len(examples)} right. For {examples[0][1]!r} it says {answers[0]!r}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("-o", "--output", help="a .safetensors file for the adapters")
    options = parser.parse_args()

    model, tokenizer = models.load(options.source), models.Tokenizer(options.source)
    training = appointments(tokenizer, TRAINING_NAMES, options.steps * BATCH)
    test = appointments(tokenizer, TEST_NAMES, HELD_OUT)
    examine("Before", model, tokenizer, test)

    plait.random.seed(0)
    nn.lora(model.freeze(), "*.q_proj", "*.v_proj", rank=8, alpha=16)
    adapters = model.trainable_parameters()
    print(
        f"Training {sum(x.size for x in adapters.values()):,} of {sum(x.size for x in model.parameters().values()):,}."
    )
    batches = plait.data.batches(as_arrays(training, tokenizer, min(model.stop_tokens)), BATCH)
    plait.fit(model, loss, plait.optim.AdamW(lr=2e-3), batches)

    examine("After", model, tokenizer, test)
    if options.output:
        nn.save_weights(adapters, options.output)


if __name__ == "__main__":
    main()
