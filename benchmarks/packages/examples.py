"""Each package's documented example. It gets the paths of its materials, and returns what a user would look at.

Where a package would download a model from elsewhere than Hugging Face, it is pointed at a local one.
"""

import io
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.packages import materials
from benchmarks.sources import Source


class Example(NamedTuple):
    function: Callable[..., Any]
    sources: tuple[Source, ...]
    #: How far floats may be from onnxruntime's, as a share of the largest in their array. All else must be equal.
    tolerance: float
    #: What departs from the package's own example.
    note: str


EXAMPLES: dict[str, Example] = {}
DOCUMENTS = ["This is a document about pineapple", "This is a document about oranges", "Hawaii is far away."]


def example(name: str, *sources: Source, tolerance: float = 1e-4, note: str = "") -> Callable[[Any], None]:
    return lambda function: EXAMPLES.update({name: Example(function, sources, tolerance, note)})


@example("fastembed", materials.MINILM, note="MiniLM as a custom model")
def _fastembed(folder: Path) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, "model.onnx")
    return list(TextEmbedding(name, specific_model_path=str(folder)).embed(DOCUMENTS))


def _optimum(folder: Path, model_class: str, task: str, text: str, **options: Any) -> Any:
    import optimum.onnxruntime
    from transformers import AutoTokenizer, pipeline

    model = getattr(optimum.onnxruntime, model_class).from_pretrained(folder)
    return pipeline(task, model=model, tokenizer=AutoTokenizer.from_pretrained(folder))(text, **options)


@example("optimum-classify", materials.SENTIMENT)
def _classify(folder: Path) -> Any:
    return _optimum(folder, "ORTModelForSequenceClassification", "text-classification", "I love burritos!", top_k=2)


@example("optimum-generate", materials.GPT2)
def _generate(folder: Path) -> Any:
    prompt = "My name is Arthur and I live in"
    return _optimum(folder, "ORTModelForCausalLM", "text-generation", prompt, do_sample=False, max_new_tokens=20)


@example("optimum-translate", materials.T5)
def _translate(folder: Path) -> Any:
    return _optimum(folder, "ORTModelForSeq2SeqLM", "translation_en_to_de", "My name is Eustache.")


@example("sentence-transformers", materials.MINILM, note="Xenova's export of MiniLM")
def _sentence_transformers(folder: Path) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), backend="onnx").encode(DOCUMENTS)


# Its variances are differences of large means. onnxruntime's score is itself 1.4e-4 from a run in float64.
@example("magika", materials.PDF, materials.SPEECH, tolerance=1e-3)
def _magika(*paths: Path) -> Any:
    from magika import Magika

    magika = Magika()
    results = [magika.identify_bytes(b"function log(msg) {console.log(msg);}"), *magika.identify_paths(paths)]
    return [(str(result.output.label), result.score) for result in results]


@example("onnx-asr", materials.WHISPER, materials.SPEECH, note="Whisper tiny from optimum")
def _onnx_asr(folder: Path, speech: Path) -> Any:
    import onnx_asr

    return onnx_asr.load_model("whisper", folder).recognize(str(speech))


@example("chromadb", materials.MINILM, note="Xenova's export of its MiniLM")
def _chromadb(folder: Path) -> Any:
    import chromadb
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder.parent
    collection = chromadb.Client().create_collection(name="my_collection")
    collection.add(ids=["id1", "id2", "id3"], documents=DOCUMENTS)
    results = collection.query(query_texts=["This is a query document about hawaii"], n_results=2)
    return results["ids"], results["distances"]


@example("faster-whisper", materials.SPEECH, note="its VAD")
def _faster_whisper(speech: Path) -> Any:
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    audio = _samples(speech).astype(np.float32) / 32768
    probabilities = get_vad_model()(audio[: len(audio) // 512 * 512])
    return get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=200)), probabilities


@example("openwakeword", materials.SPEECH)
def _openwakeword(speech: Path) -> Any:
    from openwakeword.model import Model

    np.random.seed(0)  # It fills its buffer with the features of noise.
    predictions = Model(vad_threshold=0.5).predict_clip(str(speech))
    return np.array([[frame[word] for word in sorted(frame)] for frame in predictions], np.float32)


# onnxruntime's sound is itself 1e-4 from a run in float64.
@example("piper-tts", materials.PIPER, tolerance=2e-4, note="without noise")
def _piper(folder: Path) -> Any:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "en_US-ljspeech-medium.onnx")
    chunks = voice.synthesize(
        "Welcome to the world of speech synthesis!", SynthesisConfig(noise_scale=0, noise_w_scale=0)
    )
    return [chunk.audio_float_array for chunk in chunks]


# It takes the phases of a spectrum that is nearly zero in places, where rounding decides them. So onnxruntime's
# own spectrograms at two levels of optimisation are 0.04 apart.
@example("kokoro-onnx", materials.KOKORO, materials.KOKORO_VOICE, tolerance=0.1, note="spectrograms compared")
def _kokoro(folder: Path, voice_folder: Path) -> Any:
    from kokoro_onnx import Kokoro
    from scipy.signal import stft

    with tempfile.TemporaryDirectory() as scratch:
        style = np.fromfile(voice_folder / "af_heart.bin", np.float32).reshape(-1, 1, 256)
        np.savez(voices := Path(scratch, "voices.npz"), af_heart=style)
        kokoro = Kokoro(str(folder / "model.onnx"), str(voices))
        samples, rate = kokoro.create("Hello. This audio generated by kokoro!", voice="af_heart", trim=False)
    return rate, samples.size, np.abs(stft(samples.ravel(), nperseg=1024)[2])


@example("ddddocr")
def _ddddocr() -> Any:
    from ddddocr import DdddOcr
    from PIL import Image, ImageDraw, ImageFont

    picture, file = Image.new("RGB", (160, 60), "white"), io.BytesIO()
    ImageDraw.Draw(picture).text((12, 6), "k7m3p", "navy", ImageFont.load_default(40))
    picture.save(file, "PNG")
    texts = [DdddOcr(beta=beta, show_ad=False).classification(file.getvalue()) for beta in (False, True)]
    return texts, DdddOcr(det=True, show_ad=False).detection(file.getvalue())


@example("flashrank", materials.RERANKER, note="another export of a MiniLM reranker")
def _flashrank(folder: Path) -> Any:
    from flashrank import Ranker, RerankRequest

    with tempfile.TemporaryDirectory() as cache:
        own = Path(shutil.copytree(folder, Path(cache, "ms-marco-MiniLM-L-12-v2")))
        (own / "model.onnx").rename(own / "flashrank-MiniLM-L-12-v2_Q.onnx")
        ranker = Ranker(model_name=own.name, cache_dir=cache, log_level="ERROR")
    passages = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]
    return ranker.rerank(RerankRequest(query="Where is Hawaii?", passages=passages))


@example("nudenet", materials.PORTRAIT)
def _nudenet(portrait: Path) -> Any:
    from nudenet import NudeDetector

    detector = NudeDetector()
    return detector.detect(str(portrait)), detector.detect_batch([str(portrait)] * 2)


@example("pymupdf4llm", materials.PDF)
def _pymupdf4llm(pdf: Path) -> Any:
    import pymupdf4llm

    return pymupdf4llm.to_markdown(str(pdf), use_ocr=False)


@example("rapid-layout", materials.PAGE)
def _rapid_layout(page: Path) -> Any:
    from rapid_layout import RapidLayout

    results = RapidLayout()(str(page))
    return results.class_names, np.array(results.boxes), np.array(results.scores)


@example("rapidocr", materials.PAGE)
def _rapidocr(page: Path) -> Any:
    from rapidocr import RapidOCR

    result = RapidOCR()(str(page))
    return result.txts, result.boxes, np.array(result.scores)


@example("silero-vad", materials.SPEECH)
def _silero(speech: Path) -> Any:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    return get_speech_timestamps(torch.tensor(_samples(speech) / 32768).float(), load_silero_vad(onnx=True))


def _samples(speech: Path) -> np.ndarray:
    from scipy.io import wavfile

    return wavfile.read(speech)[1]
