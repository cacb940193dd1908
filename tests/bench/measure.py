"""Runs a program and measures it. Nothing heavy is imported, since a child's peak memory starts at its parent's."""

import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M"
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


def build_lora() -> str:
    subprocess.run(["cargo", "build", "--release", "--bin", "lora"], cwd=ROOT, check=True)
    return str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "lora")


def lora_train(lora: str, flags: list[str], out: Path) -> tuple[list[dict[str, Any]], Finished]:
    """The line of metrics of each step, and the finished process."""
    finished = run([lora, "train", *flags, *PLAIN_LOOP, "--out", str(out), "--overwrite"])
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()], finished


def write_tokens(path: Path, lengths: list[tuple[int, int]]) -> Path:
    """Writes a record of random tokens for each pair of prompt and completion lengths."""
    rng = random.Random(0)
    with path.open("w") as file:
        for prompt, completion in lengths:
            ids = [rng.randrange(100, 30_000) for _ in range(prompt + completion)]
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)
    return path
