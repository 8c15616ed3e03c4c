"""The models, sounds and pictures that the examples are given. They are made once, with the real onnxruntime."""

import shutil
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import BenchmarkError
from benchmarks.sources import Source, WheelFile, run_module

SENTENCE = "Hey Jarvis. The quick brown fox jumps over the lazy dog."


@dataclass(frozen=True)
class HubFolder(Source):
    """Files of a repository on Hugging Face, side by side."""

    repository: str
    files: tuple[str, ...]

    def write(self, target: Path) -> None:
        target.mkdir()
        for file in self.files:
            shutil.copyfile(_fetched(self.repository, file), target / Path(file).name)


@dataclass(frozen=True)
class OptimumExport(Source):
    repository: str
    task: str

    def write(self, target: Path) -> None:
        _fetched(self.repository, "config.json")
        options = ["--model", self.repository, "--task", self.task, str(target)]
        run_module(f"export {self.repository}", "optimum.commands.optimum_cli", "export", "onnx", *options)


@dataclass(frozen=True)
class Speech(Source):
    """`SENTENCE` in Piper's voice at 16 kHz, between two seconds of silence."""

    def write(self, target: Path) -> None:
        from piper import PiperVoice, SynthesisConfig
        from scipy.signal import resample_poly

        voice = PiperVoice.load(PIPER.path() / "en_US-ljspeech-medium.onnx")
        chunks = voice.synthesize(SENTENCE, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        sound = np.concatenate([np.pad(chunk.audio_float_array, (0, 11025)) for chunk in chunks])
        samples = np.pad(resample_poly(sound, 16000, voice.config.sample_rate), 16000)
        with wave.open(str(target), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((samples * 24000).astype("<i2").tobytes())


@dataclass(frozen=True)
class Report(Source):
    """A page with headings, paragraphs and a table, as a PDF or as a picture."""

    def write(self, target: Path) -> None:
        import pymupdf

        rows = [("Region", "Orders", "Returns"), ("North", 1204, 31), ("South", 877, 12), ("West", 2310, 54)]
        cells = ("".join(f'<td style="border: 1px solid; padding: 6px 30px">{x}</td>' for x in row) for row in rows)
        table = f'<table style="border-collapse: collapse"><tr>{"</tr><tr>".join(cells)}</tr></table>'
        text = "<p>" + "Orders rose in every region, while the share of returns stayed as low as before. " * 4 + "</p>"
        page = (document := pymupdf.open()).new_page()
        page.insert_htmlbox((60, 60, 540, 780), f"<h1>Annual report</h1>{text}<h2>By region</h2>{table}{text}")
        (document if self.suffix == ".pdf" else page.get_pixmap(dpi=100)).save(target)


class UnavailableError(BenchmarkError):
    """A model cannot be had here."""


def _fetched(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, file)
    except OSError as error:
        raise UnavailableError(f"cannot fetch {file} of {repository} ({type(error).__name__})") from None


def _folder(name: str, repository: str, *files: str) -> HubFolder:
    return HubFolder(f"packages/{name}", repository, files, suffix="")


def _export(name: str, repository: str, task: str) -> OptimumExport:
    return OptimumExport(f"packages/{name}", repository, task, suffix="")


_TOKENIZER = ("config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MINILM = _folder("minilm/onnx", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", *_TOKENIZER)
PIPER = _folder("piper", "rhasspy/piper-voices", _VOICE, f"{_VOICE}.json")
KOKORO = _folder("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
KOKORO_VOICE = _folder("kokoro-voice", "onnx-community/Kokoro-82M-v1.0-ONNX", "voices/af_heart.bin")
SENTIMENT = _export("sentiment", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification")
GPT2 = _export("gpt2", "distilbert/distilgpt2", "text-generation-with-past")
T5 = _export("t5", "google-t5/t5-small", "text2text-generation-with-past")
WHISPER = _export("whisper", "openai/whisper-tiny", "automatic-speech-recognition-with-past")
RERANKER = _export("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification")
SPEECH = Speech("packages/speech", suffix=".wav")
PDF, PAGE = Report("packages/report", suffix=".pdf"), Report("packages/report", suffix=".png")
PORTRAIT = WheelFile("astronaut", "scikit-image==0.26.0", "skimage/data/astronaut.png", suffix=".png")
