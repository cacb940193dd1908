"""Runs a program and measures it. Nothing heavy is imported, since a child's peak memory starts at its parent's."""

import json
import math
import os
import platform
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIT = "google/vit-base-patch16-224"
ADAPTER = ["--rank", "16", "--alpha", "32", "--lr", "5e-4"]
# What PEFT's side does without being told.
PLAIN_LOOP = "--dropout 0 --schedule constant --warmup 0 --weight-decay 0 --clip 1 --no-shuffle".split()


@dataclass(frozen=True)
class Finished:
    stdout: str
    stderr: str
    peak_bytes: int


def run(command: list[str]) -> Finished:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{stderr.read()}")
        return Finished(stdout.read(), stderr.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def processor_facts() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def processor_kind() -> str:
    """`bf16` if it has such instructions, else `AMD` or `other`."""
    facts = processor_facts()
    if {"avx512_bf16", "amx_bf16"} & set(facts.get("flags", "").split()):
        return "bf16"
    return "AMD" if facts.get("vendor_id") == "AuthenticAMD" else "other"


def processor_name() -> str:
    facts = processor_facts()
    return f"{facts.get('model name', platform.machine())} (family {facts.get('cpu family', 'unknown')})"


def build_lora(*flags: str) -> str:
    subprocess.run(["cargo", "build", "--release", "--bin", "lora", *flags], cwd=ROOT, check=True)
    return str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "lora")


def lora_train(lora: str, flags: list[str], out: Path) -> tuple[list[dict[str, Any]], Finished]:
    """The line of metrics of each step, and the finished process."""
    finished = run([lora, "train", *flags, *PLAIN_LOOP, "--out", str(out), "--overwrite"])
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()], finished


def write_tokens(path: Path, lengths: list[tuple[int, int]], shared: int = 0) -> Path:
    """Writes a record of random tokens for each pair of prompt and completion lengths, after a `shared` start."""
    rng = random.Random(0)
    start = [rng.randrange(100, 30_000) for _ in range(shared)]
    with path.open("w") as file:
        for prompt, completion in lengths:
            ids = [rng.randrange(100, 30_000) for _ in range(prompt + completion)]
            print(
                json.dumps({"input_ids": start + ids, "labels": [-100] * (shared + prompt) + ids[prompt:]}), file=file
            )
    return path


def write_images(path: Path, count: int) -> Path:
    """Writes images of noise in four classes."""
    from PIL import Image

    rng = random.Random(0)
    for index in range(count):
        folder = path / str(index % 4)
        folder.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (224, 224), rng.randbytes(224 * 224 * 3)).save(folder / f"{index}.png")
    return path


def write_llama(path: Path, vocabulary: int = 30_000) -> Path:
    """Writes a Llama of 4 layers and width 256, with small random bf16 weights."""
    block = {f"self_attn.{name}_proj": [256, 256] for name in "qkvo"}
    block |= {"mlp.gate_proj": [688, 256], "mlp.up_proj": [688, 256], "mlp.down_proj": [256, 688]}
    block |= {"input_layernorm": [256], "post_attention_layernorm": [256]}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(4) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": [vocabulary, 256], "model.norm": [256], "lm_head": [vocabulary, 256]}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    weights, text = bytearray(random.Random(0).randbytes(1 << 16)), json.dumps(header).encode()
    weights[1::2] = bytes(0x3C | high & 0x80 for high in weights[1::2])
    path.mkdir()
    with (path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(weights[: end - start] for start in range(0, end, len(weights)))
    (path / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 4}))
    return path
