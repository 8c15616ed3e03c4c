"""Exports a network in its default configuration, with random weights. `sources.RandomExport` runs this."""

import sys

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(x).values()))


def settle_statistics(model: torch.nn.Module, x: torch.Tensor) -> None:
    """With their initial statistics, batch norms let activations die away into subnormals, which no real model has."""
    for norm in model.eval().modules():
        if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
            norm.train().momentum = 1.0
    with torch.no_grad():
        model(x)
    model.eval()


def export(target: str, architecture: str, exporter: str, takes: str, *sizes: str) -> None:
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model, (batch, *shape) = FirstOutput(kind(kind.config_class())), map(int, sizes)
    if takes == "words":
        x, free = torch.randint(3, 1000, (batch, *shape)), {"x": {1: "length"}}
    else:
        x, free = torch.randn(batch, *shape), None
        settle_statistics(model, torch.randn(4, *shape) * torch.tensor([0.5, 1, 1, 2]).reshape(4, *[1] * len(shape)))
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": free}
    torch.onnx.export(model.eval(), (x,), target, dynamo=exporter == "dynamo", external_data=False, **names)


if __name__ == "__main__":
    export(*sys.argv[1:])
