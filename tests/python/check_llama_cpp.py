"""Runs what `lora export` writes in the real llama.cpp.

Each decoder gets a PEFT adapter with mixed ranks. llama.cpp must then give transformers' tokens, PEFT's logits, and
the greedy text of `lora generate`, both with the adapter beside the model and with it merged in.

Usage: python tests/python/check_llama_cpp.py [--lora target/release/lora] [--llama-cpp DIR] [--real]
llama.cpp's programs come from DIR, or else from the PATH: `micromamba create -p ENV -c conda-forge llama.cpp`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
import transformers as hf
from llama_server import EXACT, llama_server
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Each tiny decoder, with one of the kinds of tokenizer that the export describes.
TINY = {
    "llama": "chatml",
    "llama3": "headers",
    "mistral": "brackets",
    "qwen2": "thinking",
    "qwen3": "thinking",
    "gpt2": "",
    "gemma3": "brackets",
    "gemma4": "brackets",
    "qwen3_5": "thinking",
    "phi3": "brackets",
    "smollm3": "headers",
    "qwen3_moe": "thinking",
    "mixtral": "brackets",
}
LINEAR = [f"{name}_proj" for name in [*"qkvo", "gate", "up", "down"]]
TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "gemma4_text": [*LINEAR, "per_layer_input_gate"],
    "qwen3_5_text": [*LINEAR, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "qwen3_moe": [*LINEAR, "gate"],
    "mixtral": [*LINEAR[:4], "w1", "w2", "w3"],
}
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
PROMPT = "the cat's 1234 hats sat on the café mat, and then the dog ran in the"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 32
# How far logits may be from PEFT's, as a share of their standard deviation.
TOLERANCES = {"f32": 0.01, "f16": 0.05}
CONTEXT = ["--ctx-size", "128"]


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout.decode(errors="replace")


def tiny_model(name: str, folder: Path) -> Path:
    shutil.copytree(FIXTURES / "models" / name, folder)
    if TINY[name]:
        shutil.copytree(FIXTURES / "data" / "tokenizers" / TINY[name], folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    # The export's context ends at the sliding window, so that has to hold the whole text.
    if config.get("sliding_window") and "gemma" not in name:
        config["sliding_window"] = 128
    # llama.cpp chooses LongRoPE's factors by the size of its context, and not by the length of the text.
    if name == "phi3":
        config["original_max_position_embeddings"] = 8
    (folder / "config.json").write_text(json.dumps(config))
    # A random model would write bytes that are no text, so those tokens get rows of zeros and never win.
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(config["vocab_size"])]
    illegible = torch.tensor([not (text.strip() and text.isascii() and text.isprintable()) for text in texts])
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for tensor in tensors.values():
            if len(tensor) == len(illegible):
                tensor[illegible] = 0
        save_file(tensors, path, {"format": "pt"})
    return folder


def with_adapter(model: str, folder: Path, spread: float) -> Any:
    base = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if base.config.model_type == "gemma4_text":
        # llama.cpp looks GELU up in a table of f16, and this family's unscaled attention magnifies that rounding.
        for module in (module for name, module in base.named_modules() if name.endswith("act_fn")):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, __, output: output.half().float())
    is_gpt2 = base.config.model_type == "gpt2"
    targets = list(TARGETS.get(base.config.model_type, LINEAR))
    if not base.config.tie_word_embeddings:
        targets += ["embed_tokens", "lm_head"]
    config = peft.LoraConfig(
        r=4,
        lora_alpha=10,
        target_modules=targets,
        rank_pattern={targets[0]: 8, targets[1]: 2},
        alpha_pattern={targets[2]: 3},
        fan_in_fan_out=is_gpt2,
        task_type="CAUSAL_LM",
    )
    adapted: Any = peft.get_peft_model(base, config).eval()
    torch.manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@dataclass
class Checker:
    lora: Path
    llama_cpp: Path
    failures: int = 0

    def report(self, what: str, passed: bool, detail: object) -> None:
        print(f"{'ok  ' if passed else 'FAIL'} {what}: {detail}", flush=True)
        self.failures += not passed

    def logits(self, files: list[str | Path], scratch: Path) -> tuple[list[int], Any]:
        """The tokens that llama.cpp makes of the prompt, and its logits after them."""
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            run(
                self.llama_cpp / "llama-debug",
                *files,
                *EXACT,
                *CONTEXT,
                "-p",
                PROMPT,
                "--save-logits",
                "--logits-output-dir",
                out,
            )
            logits, tokens = sorted(Path(out).glob("*.bin"), key=lambda path: path.stem.endswith("tokens"))
            return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)

    def greedy_text(self, files: list[str | Path], prompt: str, chat: bool) -> str:
        """Asks llama-server, because llama-completion can exit before it has printed all of its text."""
        # The tiny models' templates use more of Jinja than llama.cpp has, and plain text needs none.
        template = ["--jinja"] if chat else ["--chat-template", "chatml"]
        with llama_server(self.llama_cpp, *files, *CONTEXT, *template) as ask:
            if chat:
                prompt = ask("/apply-template", {"messages": [{"role": "user", "content": prompt}]})["prompt"]
            answer = ask("/completion", {"prompt": prompt, "n_predict": NEW_TOKENS, "temperature": 0})
            return str(answer["content"]).strip()

    def check_rounded(self, name: str, model: str, adapter: Path, scratch: Path, spread: float) -> None:
        """Files in 4 bits run, and one of llama-quantize's is read here as `gguf` decodes it."""
        ours, theirs, decoded = (scratch / f"{it}.gguf" for it in ["q4", "their-q4", "decoded"])
        for dtype in ["q4_0", "q4_k_m"]:
            run(
                self.lora,
                "export",
                "--model",
                model,
                "--adapter",
                adapter,
                "--dtype",
                dtype,
                "--out",
                ours,
                "--overwrite",
            )
            run(self.llama_cpp / "llama-quantize", scratch / "f32.gguf", theirs, dtype, "1")
            exact, *rounded = (self.logits(["-m", path], scratch)[1] for path in [scratch / "f32.gguf", ours, theirs])
            own, usual = (np.std(logits - exact) / spread for logits in rounded)
            self.report(
                f"{name}, merged in {dtype}, error", own < 2 * usual, f"{own:.3f}, and llama-quantize's {usual:.3f}"
            )
        run(self.lora, "export", "--model", theirs, "--dtype", "f32", "--out", decoded)
        found = {it.name: it.data for it in gguf.GGUFReader(decoded).tensors}
        wanted = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in gguf.GGUFReader(theirs).tensors}
        # Blocks whose columns must be reordered are kept in f16.
        same = found.keys() == wanted.keys() and all(np.allclose(found[it], wanted[it], 1e-3, 1e-6) for it in wanted)
        self.report(f"{name}, llama-quantize's q4_k_m, read and written again", same, f"{len(found)} tensors")

    def check(self, name: str, model: str, scratch: Path, real: bool) -> None:
        adapter = scratch / "adapter"
        adapted = with_adapter(model, adapter, 0.02 if real else 0.07)
        tokenizer = hf.AutoTokenizer.from_pretrained(model)
        ids = tokenizer(PROMPT).input_ids
        expected = adapted(torch.tensor([ids])).logits[0, -1].numpy()
        with adapted.disable_adapter():
            effect = np.abs(adapted(torch.tensor([ids])).logits[0, -1].numpy() - expected).max() / expected.std()
        self.report(f"{name}, the adapter's effect on the logits", effect > 10 * TOLERANCES["f32"], f"{effect:.2f}")

        def export(file: str, dtype: str, *flags: str | Path) -> Path:
            run(self.lora, "export", "--model", model, "--dtype", dtype, "--out", scratch / file, *flags)
            return scratch / file

        beside: list[str | Path] = ["-m", export("base.gguf", "f32"), "--lora"]
        beside.append(export("adapter.gguf", "f32", "--adapter", adapter, "--adapter-only"))
        ways = {("beside", "f32"): beside}
        for dtype in TOLERANCES:
            ways["merged", dtype] = ["-m", export(f"{dtype}.gguf", dtype, "--adapter", adapter)]
        for (way, dtype), files in ways.items():
            tokens, logits = self.logits(files, scratch)
            error = np.abs(logits - expected).max() / expected.std()
            detail = f"{error:.4f}" if tokens == ids else f"tokens {tokens}, not {ids}"
            self.report(f"{name}, {way} in {dtype}, logits", tokens == ids and error < TOLERANCES[dtype], detail)

        # What rounding to 8 bits costs depends on the model, so that file must equal llama.cpp's own rounding instead.
        run(self.llama_cpp / "llama-quantize", scratch / "f32.gguf", scratch / "theirs.gguf", "q8_0", "1")
        rounded = [export("q8_0.gguf", "q8_0", "--adapter", adapter), scratch / "theirs.gguf"]
        logits, reference = (self.logits(["-m", path], scratch)[1] for path in rounded)
        error, loss = (np.abs(logits - other).max() / expected.std() for other in [reference, expected])
        detail = f"{error:.4f} from llama-quantize's, {loss:.4f} from PEFT's"
        self.report(f"{name}, merged in q8_0, logits", error < TOLERANCES["f32"], detail)

        self.check_rounded(name, model, adapter, scratch, expected.std())

        for prompt, chat in [(PROMPT, False), *[(QUESTION, True)] * (real and bool(tokenizer.chat_template))]:
            flags = ["--max-tokens", str(NEW_TOKENS), "--temperature", "0", "--json", *["--raw"] * (not chat)]
            answer = run(self.lora, "generate", "--model", model, "--adapter", adapter, "--prompt", prompt, *flags)
            ours = json.loads(answer)["text"].strip()
            for way in ["beside", "merged"]:
                theirs = self.greedy_text(ways[way, "f32"], prompt, chat)
                same = ours == theirs != ""
                what = f"{name}, {way}, greedy {'chat' if chat else 'text'}"
                self.report(what, same, repr(ours) if same else f"{theirs!r}, not {ours!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lora", type=Path, default=Path("target/release/lora"), help="the command to test")
    parser.add_argument("--llama-cpp", type=Path, default=Path(), help="the folder of llama.cpp's programs")
    parser.add_argument("--real", action="store_true", help="also check SmolLM2 and DistilGPT2, which are downloaded")
    parser.add_argument("only", nargs="*", help="check only these models")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    logging: Any = hf.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    checker = Checker(arguments.lora.resolve(), arguments.llama_cpp)
    for name in arguments.only or [*TINY, *REAL * arguments.real]:
        with tempfile.TemporaryDirectory() as scratch:
            model = str(tiny_model(name, Path(scratch) / "model")) if name in TINY else name
            checker.check(name, model, Path(scratch), real=name not in TINY)
    sys.exit(f"{checker.failures} checks failed" if checker.failures else 0)


if __name__ == "__main__":
    main()
