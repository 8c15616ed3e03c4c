"""Shows which pixels decide an ONNX classifier's answer: the gradient of its best score by its input.

The model takes one input of [batch, 3, height, width], scaled as for ImageNet, and its first output holds the
scores. Without a model and a picture, a small classifier of colours looks at a red disc and a blue square.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw, ImageOps

import plait

IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# For a model that leaves the height and width free.
USUAL_SIDE = 224


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an ONNX file, or hf://owner/repo/file.onnx")
    parser.add_argument("picture", nargs="?", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("saliency.png"))
    options = parser.parse_args()
    if options.model and not options.picture:
        parser.error("a model needs a picture")

    model = plait.load(options.model or colour_classifier())
    picture = Image.open(options.picture).convert("RGB") if options.picture else disc_and_square()
    (port,) = model.inputs.values()
    height, width = (size if isinstance(size, int) else USUAL_SIDE for size in port.shape[-2:])
    picture = ImageOps.fit(picture, (width, height))

    def best_score(pixels: plait.Tensor) -> tuple[plait.Tensor, plait.Tensor]:
        scaled = (pixels - IMAGENET_MEAN) / IMAGENET_DEVIATION
        outputs = model(plait.moveaxis(scaled, -1, 0)[None])
        scores = outputs[0] if isinstance(outputs, tuple) else outputs
        return plait.max(scores), plait.argmax(scores)

    @plait.jit
    def saliency(pixels: plait.Tensor) -> tuple[plait.Tensor, plait.Tensor]:
        gradient, label = plait.grad(best_score, has_aux=True)(pixels)
        return plait.max(abs(gradient), axis=-1), label

    strength, label = saliency(np.asarray(picture) / 255)
    side_by_side(picture, np.asarray(strength)).save(options.output)
    print(f"The model says class {int(label)}. The picture and its saliency map are in {options.output}.")


def side_by_side(picture: Image.Image, strength: NDArray[np.float64]) -> Image.Image:
    # A few extreme pixels would leave all the others black.
    brightest = np.quantile(strength, 0.995) or 1
    grey = Image.fromarray((255 * np.minimum(strength / brightest, 1)).astype(np.uint8))
    return Image.fromarray(np.hstack([picture, ImageOps.colorize(grey, "black", "yellow", mid="red")]))


def colour_classifier() -> onnx.ModelProto:
    """Scores red, green and blue by how much of the picture has clearly more of one than of the others."""
    contrast = (np.eye(3) * 1.5 - 0.5)[:, :, None, None] * np.full((5, 5), 1 / 25)
    weights = {"contrast": contrast, "threshold": np.full(3, -1)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["picture", "contrast", "threshold"], ["excess"], pads=[2] * 4),
            helper.make_node("Relu", ["excess"], ["colourful"]),
            helper.make_node("GlobalAveragePool", ["colourful"], ["means"]),
            helper.make_node("Flatten", ["means"], ["scores"]),
        ],
        "colours",
        [helper.make_tensor_value_info("picture", TensorProto.FLOAT, ["batch", 3, 128, 128])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def disc_and_square() -> Image.Image:
    picture = Image.new("RGB", (128, 128), "grey")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((10, 10, 74, 74), "red")
    pen.rectangle((88, 88, 116, 116), "blue")
    return picture


if __name__ == "__main__":
    main()
