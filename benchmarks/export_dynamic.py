"""Writes the models of `benchmarks.dynamic` into a folder: python -P benchmarks/export_dynamic.py FOLDER

It needs torchvision, which does not import beside the PyTorch of `make bench`, so it has an environment of its own.
The weights are random, from a seed. The detectors' score thresholds decide whether there are many detections or none.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from torchvision.models import detection

SIDE, WIDTH, HEADS, WORDS = 320, 256, 4, 2000


class GreedyDecoder(nn.Module):
    """One layer of attention with a KV cache, which decodes until it says 0 or has said `most` tokens."""

    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.head, self.heads, self.size = nn.Linear(WIDTH, WORDS), HEADS, WIDTH // HEADS

    def forward(self, tokens, most):
        keys = values = torch.zeros(self.heads, 0, self.size)
        new, scores, going = tokens, torch.jit.annotate(list[torch.Tensor], []), True
        while going:
            x = self.embedding(new)
            q, k, v = self.qkv(x).reshape(-1, 3, self.heads, self.size).permute(1, 2, 0, 3).unbind(0)
            keys, values = torch.cat([keys, k], 1), torch.cat([values, v], 1)
            seen = torch.softmax(q[:, -1:] @ keys.transpose(1, 2) / 8, -1) @ values
            x = x[-1:] + seen.reshape(1, -1)
            logits = self.head(x + self.mlp(x))
            new = logits.argmax(-1)
            tokens = torch.cat([tokens, new])
            scores.append(logits.max(-1)[0])
            going = bool(new[0] != 0) and tokens.size(0) < int(most)
        return tokens, torch.cat(scores)


class RepeatInterleave(nn.Module):
    def forward(self, x, counts):
        return torch.repeat_interleave(x, counts, dim=0)


def detector(name, has_detections):
    options = {"weights": None, "weights_backbone": None}
    threshold = 0.0 if has_detections else 2.0
    if name == "ssd":
        return detection.ssd300_vgg16(**options, num_classes=21, score_thresh=threshold)
    options |= {"min_size": SIDE, "max_size": 2 * SIDE, "box_score_thresh": threshold, "box_detections_per_img": 20}
    make = detection.maskrcnn_resnet50_fpn if name == "mask-rcnn" else detection.keypointrcnn_resnet50_fpn
    return make(**options, rpn_post_nms_top_n_test=200)


def calibrated(model, image):
    """With fresh batch statistics, activations grow until every score is 0 or 1."""
    for layer in model.backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(model.eval().transform([image])[0].tensors)
    return model.eval()


def export(folder, name, make, inputs, axes):
    if not (path := folder / f"{name}.onnx").exists():
        torch.manual_seed(0)
        torch.onnx.export(
            make(), inputs, path, input_names=list(axes), dynamic_axes=axes, opset_version=17, dynamo=False
        )


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    image, tokens = torch.rand(3, SIDE, SIDE, generator=torch.Generator().manual_seed(0)), torch.arange(1, 6)
    for name in ("mask-rcnn", "keypoint-rcnn", "ssd"):
        for suffix, has_detections in (("", True), ("-none", False)):

            def make(name=name, has_detections=has_detections):
                model = detector(name, has_detections)
                return model.eval() if name == "ssd" else calibrated(model, image)

            export(folder, name + suffix, make, ([image],), {"image": {1: "height", 2: "width"}})
    axes = {"tokens": {0: "length"}, "most": {}}
    export(folder, "greedy", lambda: torch.jit.script(GreedyDecoder().eval()), (tokens, torch.tensor(9)), axes)
    axes = {"x": {0: "length"}, "counts": {0: "length"}}
    export(folder, "repeat-interleave", RepeatInterleave, (torch.rand(5, WIDTH), tokens), axes)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1]))
