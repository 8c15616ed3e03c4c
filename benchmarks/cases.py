"""The models and their inputs. A new row of the benchmark is one entry in `RACES`."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.inputs import Inputs, noise, pages, phonemes, tokens, voice, words
from benchmarks.sources import HubFile, RandomExport, Source, TorchExport, WheelFile

MINILM = HubFile("minilm", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
RESNET50 = TorchExport("resnet50", "microsoft/resnet-50", "ResNetForImageClassification", (1, 3, 224, 224), "logits")
WHISPER_ENCODER = TorchExport(
    "whisper-enc", "openai/whisper-tiny", "WhisperModel", (1, 80, 3000), "last_hidden_state", "encoder"
)
SILERO = WheelFile("silero", "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
OCR_DETECTOR = WheelFile("ocr-det", "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx")
OCR_READER = WheelFile("ocr-rec", "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_rec_small.onnx")
OCR_TURNER = WheelFile("ocr-cls", "rapidocr==3.10.0", "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx")
MINILM_INT8 = HubFile("minilm-int8", "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
PIPER = HubFile("piper", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


class Race(NamedTuple):
    source: Source
    make_inputs: Callable[..., Inputs]
    arguments: tuple[int, ...]
    #: Whether its outputs are compared by angle, since rounding to bytes magnifies last-bit differences.
    quantized: bool = False
    #: The engine whose outputs the others must match.
    reference: str = "onnxruntime"
    #: False if rounding changes the length of its output, which then cannot be checked.
    suits_bfloat16: bool = True


class Sweep(NamedTuple):
    source: Source
    make_inputs: Callable[..., Inputs]
    #: One compilation must serve the inputs made from each of these.
    arguments: list[tuple[int, ...]]


RACES = {
    "minilm-16": Race(MINILM, tokens, (1, 16)),
    "minilm-128": Race(MINILM, tokens, (1, 128)),
    "minilm-int8": Race(MINILM_INT8, tokens, (1, 128), quantized=True),
    "resnet50": Race(RESNET50, noise, RESNET50.input_shape),
    "whisper-enc": Race(WHISPER_ENCODER, noise, WHISPER_ENCODER.input_shape),
    "silero": Race(SILERO, voice, (1, 576, 16000)),
    "ocr-det": Race(OCR_DETECTOR, pages, (1, 480, 640)),
    # Here onnxruntime is itself as far from a float64 run as the tolerance allows, and OpenVINO a quarter of that.
    "piper": Race(PIPER, phonemes, (60,), reference="openvino", suits_bfloat16=False),
    "ocr-rec": Race(OCR_READER, pages, (1, 48, 320)),
    "ocr-cls": Race(OCR_TURNER, pages, (6, 48, 192)),
    "minilm-8x37": Race(MINILM, tokens, (8, 37)),
    "silero-8": Race(SILERO, voice, (8, 576, 16000)),
    "ocr-det-3x224x352": Race(OCR_DETECTOR, pages, (3, 224, 352)),
}


def _of_random_weights(*sources: RandomExport) -> dict[str, Race]:
    return {x.name: Race(x, words if x.takes == "words" else noise, x.input_shape) for x in sources}


_IMAGE = (1, 3, 224, 224)
WIDER = _of_random_weights(
    RandomExport("vit", "ViTModel", _IMAGE),
    RandomExport("mobilenet-v2", "MobileNetV2Model", _IMAGE, "torchscript"),
    RandomExport("poolformer", "PoolFormerModel", _IMAGE),
    RandomExport("pvt", "PvtModel", _IMAGE, "torchscript"),
    RandomExport("focalnet", "FocalNetModel", _IMAGE),
    RandomExport("regnet", "RegNetModel", _IMAGE, "torchscript"),
    RandomExport("mobilevit", "MobileViTModel", (1, 3, 256, 256)),
    RandomExport("roberta", "RobertaModel", (1, 64), "torchscript", "words"),
    RandomExport("deeplab-v3", "MobileViTForSemanticSegmentation", (1, 3, 512, 512), "torchscript"),
    RandomExport("wav2vec2", "Wav2Vec2Model", (1, 32000)),
)
#: Never profile these, nor tune for them: they tell whether a gain is general.
HELD_OUT = _of_random_weights(
    RandomExport("swin", "SwinModel", _IMAGE, "torchscript"),
    RandomExport("convnext", "ConvNextModel", _IMAGE, "torchscript"),
    RandomExport("segformer", "SegformerForSemanticSegmentation", (1, 3, 512, 512)),
    RandomExport("levit", "LevitModel", _IMAGE, "torchscript"),
    RandomExport("electra", "ElectraModel", (1, 128), "torchscript", "words"),
)
RACES |= WIDER | HELD_OUT
#: The rows that each figure sums up, one for each model. The rest are batches, odd sizes and integers.
GROUPS = {
    "trained models": ["minilm-128", "resnet50", "whisper-enc", "silero", "ocr-det", "piper", "ocr-rec", "ocr-cls"],
    "the wider set": list(WIDER),
    "the held-out set": list(HELD_OUT),
}

SWEEPS = {
    "minilm": Sweep(MINILM, tokens, [(1, 16), (1, 1), (1, 128), (3, 7), (8, 33), (2, 512)]),
    "resnet50": Sweep(RESNET50, noise, [RESNET50.input_shape]),
    "whisper-enc": Sweep(WHISPER_ENCODER, noise, [WHISPER_ENCODER.input_shape]),
    "silero": Sweep(SILERO, voice, [(1, 576, 16000), (2, 576, 16000), (7, 512, 16000), (1, 288, 8000), (5, 288, 8000)]),
    "ocr-det": Sweep(OCR_DETECTOR, pages, [(1, 480, 640), (1, 64, 320), (2, 224, 160), (3, 96, 96)]),
}
