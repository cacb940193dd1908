"""Runs `lora` and PEFT on the same works, in alternating rounds, and prints the ratios of speed and peak memory."""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import ADAPTER, SMOL, build_lora, lora_train, run, write_tokens

PEFT = [sys.executable, str(Path(__file__).with_name("peft_side.py"))]
PROMPT = "The history of the bicycle begins in"
DECODED_TOKENS = 128


@dataclass(frozen=True)
class Sample:
    rate: float
    peak_bytes: float


@dataclass(frozen=True)
class Work:
    unit: str
    least_speed: float
    most_memory: float | None
    sides: dict[str, Callable[[], Sample]]


@dataclass(frozen=True)
class Bench:
    lora: str
    scratch: Path
    e2e_data: Path | None

    def training(
        self, model: str, data: Path, target: str, batch: int, steps: int, per_step: float, *extra: str
    ) -> dict[str, Callable[[], Sample]]:
        flags = ["--model", model, "--data", str(data), "--target", target, *ADAPTER, *extra]
        flags += ["--batch-size", str(batch), "--steps", str(steps)]

        def rate(lines: list[dict[str, Any]]) -> float:
            # The first step pays for warming up, on both sides.
            return per_step / statistics.fmean(line["seconds"] for line in lines[1:])

        def ours() -> Sample:
            lines, finished = lora_train(self.lora, flags, self.scratch / "out")
            return Sample(rate(lines), finished.peak_bytes)

        def peft() -> Sample:
            finished = run([*PEFT, "train", *flags])
            return Sample(rate(json.loads(finished.stdout)["steps"]), finished.peak_bytes)

        return {"lora": ours, "PEFT": peft}

    def fixed(self) -> Work:
        data = write_tokens(self.scratch / "fixed.jsonl", [(0, 256)] * 14)
        return Work("tokens/s", 1.5, 0.35, self.training(SMOL, data, "all-linear", 2, 7, 512))

    def e2e(self) -> Work:
        rng = random.Random(0)
        like_e2e = [(max(8, round(rng.gauss(36, 9))), max(6, round(rng.gauss(29, 9)))) for _ in range(512)]
        data = self.e2e_data or write_tokens(self.scratch / "e2e.jsonl", like_e2e)
        return Work("examples/s", 2.3, 0.30, self.training(f"{SMOL}-Instruct", data, "all-linear", 8, 64, 8))

    def vit(self) -> Work:
        from PIL import Image

        rng = random.Random(0)
        for index in range(40):
            folder = self.scratch / "images" / str(index % 4)
            folder.mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (224, 224), rng.randbytes(224 * 224 * 3)).save(folder / f"{index}.png")
        sides = self.training("google/vit-base-patch16-224", self.scratch / "images", "q_proj,v_proj", 8, 5, 8)
        return Work("images/s", 1.2, 0.50, sides)

    def long(self) -> Work:
        data = write_tokens(self.scratch / "long.jsonl", [(0, 2048)] * 3)
        return Work("tokens/s", 1.2, 0.25, self.training(SMOL, data, "all-linear", 1, 3, 2048, "--checkpointing"))

    def decode(self) -> Work:
        adapter, data = self.scratch / "adapter", write_tokens(self.scratch / "short.jsonl", [(0, 16)])
        training = ["--model", SMOL, "--data", str(data), "--target", "all-linear", *ADAPTER, "--steps", "1"]
        lora_train(self.lora, training, adapter)
        model = ["--model", SMOL, "--adapter", str(adapter)]
        flags = ["generate", *model, "--prompt", PROMPT, "--max-tokens", str(DECODED_TOKENS)]

        def generate(command: list[str]) -> Sample:
            finished = run(command)
            report = json.loads(finished.stdout)
            return Sample(report["tokens"] / report["seconds"], finished.peak_bytes)

        sides = {
            "lora": lambda: generate([self.lora, *flags, "--temperature", "0", "--raw", "--json"]),
            "PEFT": lambda: generate([*PEFT, *flags]),
        }
        if shutil.which("llama-completion"):
            sides["llama.cpp"] = self.llama_cpp(model)
        return Work("tokens/s", 2.0, None, sides)

    def llama_cpp(self, model: list[str]) -> Callable[[], Sample]:
        base, adapter = str(self.scratch / "base.gguf"), str(self.scratch / "adapter.gguf")
        run([self.lora, "export", "--model", SMOL, "--dtype", "f16", "--out", base])
        run([self.lora, "export", *model, "--adapter-only", "--out", adapter])

        def generate() -> Sample:
            command = ["llama-completion", "-m", base, "--lora", adapter, "-p", PROMPT, "-n", str(DECODED_TOKENS)]
            finished = run([*command, "--temp", "0", "-no-cnv", "-c", "512", "-t", str(os.cpu_count())])
            milliseconds = sum(map(float, re.findall(r"eval time =\s*([\d.]+) ms", finished.stderr)))
            tokens = 1 + int(re.findall(r"eval time =.*?/\s*(\d+) runs", finished.stderr)[-1])
            return Sample(1000 * tokens / milliseconds, finished.peak_bytes)

        return generate


def measure(name: str, work: Work, rounds: int) -> dict[str, Sample]:
    """Each side's median rate and highest peak."""
    samples: dict[str, list[Sample]] = {side: [] for side in work.sides}
    for _ in range(rounds):
        for side, once in work.sides.items():
            sample = once()
            samples[side].append(sample)
            print(f"{name}, {side}: {sample.rate:.2f} {work.unit}, {sample.peak_bytes / 1e6:.0f} MB", file=sys.stderr)
    return {
        side: Sample(statistics.median(each.rate for each in taken), max(each.peak_bytes for each in taken))
        for side, taken in samples.items()
    }


def report(name: str, work: Work, results: dict[str, Sample]) -> tuple[list[str], bool]:
    """A row for each rival, and whether the floors against PEFT hold."""
    ours, rows, holds = results["lora"], [], True
    for rival, theirs in list(results.items())[1:]:
        speed, memory = ours.rate / theirs.rate, ours.peak_bytes / theirs.peak_bytes
        cells = [name, rival, f"{ours.rate:.3g} / {theirs.rate:.3g} {work.unit}", f"{speed:.2f}×"]
        cells += [f"{ours.peak_bytes / 1e6:.0f} / {theirs.peak_bytes / 1e6:.0f} MB", f"{memory:.2f}×", ""]
        if rival == "PEFT":
            holds = speed >= work.least_speed and (work.most_memory is None or memory <= work.most_memory)
            floors = f"{work.least_speed}×" + (f", {work.most_memory}×" if work.most_memory else "")
            cells[-1] = f"{floors}: {'met' if holds else 'MISSED'}"
        rows.append(f"| {' | '.join(cells)} |")
    return rows, holds


def main() -> int:
    works = {"Fixed": Bench.fixed, "E2E": Bench.e2e, "ViT": Bench.vit, "Long": Bench.long, "Decode": Bench.decode}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=list(works), default=list(works))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    parser.add_argument(
        "--e2e-data",
        type=Path,
        help="512 prompt and completion records of the E2E data set; by default, random tokens of like lengths",
    )
    args = parser.parse_args()

    table = ["| Work | Against | Speed, ours / theirs | Ratio | Peak memory | Ratio | Target |", "|---" * 7 + "|"]
    all_hold = True
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.lora or build_lora(), Path(scratch), args.e2e_data)
        for name in args.works:
            work = works[name](bench)
            rows, holds = report(name, work, measure(name, work, args.rounds))
            table += rows
            all_hold &= holds
    print("\n".join(table))
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
