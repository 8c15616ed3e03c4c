"""llama.cpp as a peer: its file of a Llama model, and its own programs for speed and perplexity."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

import plait
from benchmarks import BenchmarkError
from benchmarks.sources import cache_directory

TYPES = {16: "BF16", 8: "Q8_0", 4: "Q4_0"}
HOW_TO_GET = "micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*', and then pass --llama DIR/bin"


class LlamaCpp:
    def __init__(self, programs: str | None, folder: Path, threads: int) -> None:
        self._programs, self._folder, self._threads = programs, folder, threads
        self._find("llama-bench")

    def features(self) -> str:
        """The instruction sets that it was built for, on which its speed depends."""
        report = "".join(self._run("llama-completion", "-m", self.file(4), "-p", "a", "-n", 1, "-no-cnv"))
        return ", ".join(re.findall(r"(\w+) = 1", re.findall(r"CPU : (.*)", report)[0]))

    def speeds(self, bits: int, prompt: int, decoded: int, runs: int) -> tuple[float, float]:
        """The median tokens a second over a prompt, and then over single tokens from an empty cache."""
        arguments = ["-m", self.file(bits), "-t", self._threads, "-p", prompt, "-n", decoded, "-r", runs, "-o", "json"]
        first, second = (np.median(test["samples_ts"]) for test in json.loads(self._run("llama-bench", *arguments)[0]))
        return float(first), float(second)

    def perplexity(self, bits: int, text: Path, length: int, pieces: int) -> float:
        arguments = ["-m", self.file(bits), "-t", self._threads, "-f", text, "-c", length, "--chunks", pieces]
        report = "".join(self._run("llama-perplexity", *arguments, "-b", length, "--no-escape"))
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[-1])

    def file(self, bits: int) -> Path:
        path = cache_directory() / f"{self._folder.name}-{TYPES[bits]}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part")
            if bits == 16:
                _convert(self._folder, unfinished)
            else:
                self._run("llama-quantize", self.file(16), unfinished, TYPES[bits], self._threads)
            unfinished.replace(path)
        return path

    def _find(self, program: str) -> str:
        if (found := shutil.which(program, path=self._programs)) is None:
            raise BenchmarkError(f"{program} is not in {self._programs or 'PATH'}. To get it: {HOW_TO_GET}")
        return found

    def _run(self, program: str, *arguments: object) -> tuple[str, str]:
        command = [self._find(program), *map(str, arguments)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BenchmarkError(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout, done.stderr


def _convert(folder: Path, path: Path) -> None:
    """Writes SmolLM2's bfloat16 weights, settings and vocabulary as GGUF."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in tokens])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored, array in plait.nn.read_weights(folder).items():
        name = names.get_name(stored, try_suffixes=[".weight"])
        if "q_proj" in stored or "k_proj" in stored:
            # llama.cpp rotates neighbouring elements, where the file has them half a head apart.
            array = array.reshape(-1, 2, head_size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(name, array.astype(np.float32))
        else:
            writer.add_tensor(name, array.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
