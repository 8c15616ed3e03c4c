"""Exports a transformers model to ONNX. `sources.TorchExport` runs this, and explains the arguments."""

import sys

import torch
import transformers


class OneOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x), self.field)


def export(target: str, repository: str, architecture: str, submodule: str, output: str, *shape: str) -> None:
    model = getattr(transformers, architecture).from_pretrained(repository).get_submodule(submodule)
    torch.onnx.export(
        OneOutput(model, output).eval(),
        (torch.zeros(*map(int, shape)),),
        target,
        input_names=["x"],
        output_names=["y"],
        external_data=False,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])
