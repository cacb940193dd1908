"""Runs `lora` and its peers on the same workloads, in alternating rounds, and prints the ratios of speed and memory."""

import argparse
import json
import os
import random
import re
import shlex
import shutil
import statistics
import sys
import tempfile
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from measure import (
    ADAPTER,
    ROOT,
    SMOL,
    SMOLVLM,
    VIT,
    build_lora,
    lora_train,
    processor_kind,
    processor_name,
    run,
    write_images,
    write_tokens,
)

PEFT = [sys.executable, str(Path(__file__).with_name("peft_side.py"))]
OTHER_PEER = [sys.executable, str(ROOT / "tests" / "python" / "time_peer.py")]
TRL = [sys.executable, str(Path(__file__).with_name("trl_side.py"))]
# The reward of TRL's side, as a program.
LENGTH = "import json, sys\nfor line in sys.stdin: print(len(json.loads(line)['generated']))"
PROMPT = "The history of the bicycle begins in"
DECODED_TOKENS = 128
PRECISIONS = ["fast", "exact"]
MOST_LOSS_GAP = 0.005
MOST_ACCURACY_GAP = 0.03
# The least speed beside the fastest peer, on each kind of processor. The other is held to the workload's own floor.
FLOORS = {
    "bf16": {"Fixed": 2.0, "E2E": 4.0, "Long": 2.9, "Large": 1.3, "Prompted": 9.5, "ViT": 1.5},
    "AMD": {"Fixed": 2.25, "E2E": 3.5, "Long": 2.05, "Large": 1.95, "Prompted": 6.7, "ViT": 1.7, "Whisper": 1.65},
    "other": {"Fixed": 2.1, "E2E": 3.5, "Large": 1.5, "ViT": 1.6},
}


@dataclass(frozen=True)
class Sample:
    rate: float
    peak_bytes: float


Sides = dict[str, Callable[[], Sample]]


@dataclass(frozen=True)
class Floor:
    least_speed: float
    most_memory: float | None = None


@dataclass(frozen=True)
class Workload:
    unit: str
    # By rival. The first of `lora`'s precisions is held to them.
    floors: dict[str, Floor]
    sides: Sides


@dataclass(frozen=True)
class Bench:
    lora: str
    scratch: Path
    e2e_data: Path | None
    xquad_data: Path | None
    fsdd_data: Path | None
    pairs_data: Path | None
    vqa_data: Path | None
    latex_data: Path | None
    peer_types: list[str]
    precisions: list[str]

    def training(
        self, model: str, data: Path, target: str, batch: int, steps: int, per_step: float, *extra: str
    ) -> Sides:
        flags = ["--model", model, "--data", str(data), "--target", target, *ADAPTER, *extra]
        flags += ["--batch-size", str(batch), "--steps", str(steps)]
        peer = [*PEFT, "train"] if model in [VIT, SMOLVLM] or "SmolLM2" in model else OTHER_PEER
        return self.beside("PEFT", peer, flags, per_step)

    def beside(self, rival: str, peer: list[str], flags: list[str], per_step: float) -> Sides:
        def rate(lines: list[dict[str, Any]], first: int = 1) -> float:
            # The first step pays for warming up, on both sides.
            return per_step / statistics.fmean(line["seconds"] for line in lines[first:])

        def ours(precision: str) -> Sample:
            # Each image is encoded once, so the first step counts too, and no check may do that before it.
            sees = ["--no-gradient-check"] if "--image-size" in flags else []
            lines, finished = lora_train(self.lora, [*flags, *sees, "--precision", precision], self.scratch / precision)
            return Sample(rate(lines, first=0 if sees else 1), finished.peak_bytes)

        def theirs(dtype: str) -> Sample:
            finished = run([*peer, *flags, "--dtype", dtype])
            return Sample(rate(json.loads(finished.stdout)["steps"]), finished.peak_bytes)

        sides: Sides = {precision: partial(ours, precision) for precision in self.precisions}
        return sides | {f"{rival} {dtype}": partial(theirs, dtype) for dtype in self.peer_types}

    def with_trl(self, objective: str, data: Path, batch: int, steps: int, *extra: str) -> Sides:
        """Both sides start from one new adapter."""
        flags, start = ["--model", f"{SMOL}-Instruct"], self.scratch / "start"
        tokens = write_tokens(self.scratch / "short.jsonl", [(0, 16)])
        lora_train(
            self.lora, [*flags, "--data", str(tokens), "--target", "all-linear", "--lr", "0", "--steps", "1"], start
        )
        flags += ["--adapter", str(start), "--objective", objective, "--data", str(data), "--lr", "5e-5", *extra]
        flags += ["--batch-size", str(batch), "--steps", str(steps)]
        return self.beside("TRL", [*TRL, "--out", str(self.scratch)], flags, batch)

    def pairs(self, source: Path, count: int | None = None) -> Path:
        """A random part of the pairs, each prompt with a line break at its end."""
        records = [json.loads(line) for line in source.read_text().splitlines()]
        lines = (json.dumps({**it, "prompt": it["prompt"] + "\n"}) for it in records)
        path = self.scratch / f"pairs-{count}.jsonl"
        path.write_text("\n".join(random.Random(0).sample(list(lines), count or len(records))))
        return path

    def dpo(self) -> Workload | None:
        sides = self.pairs_data and self.with_trl("dpo", self.pairs(self.pairs_data, 64), 4, 16)
        return Workload("pairs/s", {"TRL f32": Floor(3, 0.25)}, sides) if sides else None

    def grpo(self) -> Workload:
        data, topics = self.scratch / "prompts.jsonl", ["bicycles", "the sea", "bread", "the moon", "chess"]
        chats = ([{"role": "user", "content": f"Tell me about {topic}."}] for topic in topics)
        data.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
        reward = ["--reward", "program:" + shlex.join([sys.executable, "-S", "-c", LENGTH]), "--max-tokens", "48"]
        return Workload("prompts/s", {"TRL f32": Floor(3)}, self.with_trl("grpo", data, 1, len(topics), *reward))

    def distill(self) -> Workload | None:
        teacher = ["--teacher", "HuggingFaceTB/SmolLM2-360M-Instruct"]
        sides = self.e2e_data and self.with_trl("distill", self.e2e_data, 8, 16, *teacher)
        return Workload("examples/s", {"TRL f32": Floor(3, 0.35), "TRL bf16": Floor(1.5)}, sides) if sides else None

    def fixed(self) -> Workload:
        data = write_tokens(self.scratch / "fixed.jsonl", [(0, 256)] * 14)
        return Workload("tokens/s", {"PEFT f32": Floor(1.9, 0.27)}, self.training(SMOL, data, "all-linear", 2, 7, 512))

    def e2e(self) -> Workload:
        rng = random.Random(0)
        like_e2e = [(max(8, round(rng.gauss(36, 9))), max(6, round(rng.gauss(29, 9)))) for _ in range(512)]
        data = self.e2e_data or write_tokens(self.scratch / "e2e.jsonl", like_e2e)
        sides = self.training(f"{SMOL}-Instruct", data, "all-linear", 8, 64, 8)
        return Workload("examples/s", {"PEFT f32": Floor(2.9, 0.22)}, sides)

    def vit(self) -> Workload:
        sides = self.training(VIT, write_images(self.scratch / "images", 40), "q_proj,v_proj", 8, 5, 8)
        return Workload("images/s", {"PEFT f32": Floor(1.45, 0.42)}, sides)

    def long(self) -> Workload:
        data = write_tokens(self.scratch / "long.jsonl", [(0, 2048)] * 3)
        sides = self.training(SMOL, data, "all-linear", 1, 3, 2048, "--checkpointing")
        return Workload("tokens/s", {"PEFT f32": Floor(1.75, 0.16)}, sides)

    def large(self) -> Workload:
        data = write_tokens(self.scratch / "large.jsonl", [(0, 256)] * 3)
        sides = self.training("HuggingFaceTB/SmolLM2-1.7B-Instruct", data, "all-linear", 1, 3, 256)
        return Workload("tokens/s", {"PEFT f32": Floor(1.8, 0.42)}, sides)

    def prompted(self) -> Workload:
        data = write_tokens(self.scratch / "prompted.jsonl", [(24, 24)] * 32, shared=160)
        return Workload("examples/s", {"PEFT f32": Floor(5, 0.12)}, self.training(SMOL, data, "all-linear", 8, 4, 8))

    def minilm(self) -> Workload | None:
        if not self.xquad_data:
            return None
        # In the file's order a batch has few passages, each of which `lora` would embed only once.
        lines, data = self.xquad_data.read_text().splitlines(), self.scratch / "xquad.jsonl"
        data.write_text("\n".join(random.Random(0).sample(lines, len(lines))))
        sides = self.training("sentence-transformers/all-MiniLM-L6-v2", data, "all-linear", 16, 7, 16)
        return Workload("examples/s", {"PEFT f32": Floor(1.3, 0.5)}, sides)

    def rerank(self) -> Workload | None:
        if not self.xquad_data:
            return None
        records, rng = [json.loads(line) for line in self.xquad_data.read_text().splitlines()], random.Random(0)
        pairs = [(it, it if rng.random() < 0.5 else rng.choice(records)) for it in rng.sample(records, 112)]
        labelled = (
            {"query": own["anchor"], "passage": other["positive"], "label": int(own["positive"] == other["positive"])}
            for own, other in pairs
        )
        data = self.scratch / "labelled.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in labelled))
        sides = self.training("cross-encoder/ms-marco-MiniLM-L6-v2", data, "all-linear", 16, 7, 16)
        return Workload("pairs/s", {"PEFT f32": Floor(2, 0.35), "PEFT bf16": Floor(1.2)}, sides)

    def flan_t5(self) -> Workload | None:
        sides = self.e2e_data and self.training("google/flan-t5-small", self.e2e_data, "all-linear", 8, 9, 8)
        return Workload("examples/s", {"PEFT f32": Floor(1.3, 0.5)}, sides) if sides else None

    def whisper(self) -> Workload | None:
        data, flags = self.fsdd_data, ["--language", "en"]
        sides = data and self.training("openai/whisper-tiny", data, "q_proj,v_proj", 4, 4, 4, *flags)
        return Workload("clips/s", {"PEFT f32": Floor(1.3, 0.5)}, sides) if sides else None

    def seeing(self, source: Path, records: list[dict[str, str]], steps: int) -> Sides:
        data = Path(tempfile.mkdtemp(dir=self.scratch))
        for record in records:
            shutil.copyfile(source / record["file_name"], data / record["file_name"])
        (data / "metadata.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return self.training(SMOLVLM, data, "all-linear", 4, steps, 4, "--image-size", "512")

    def vqa(self) -> Workload | None:
        if not self.vqa_data:
            return None
        questions: dict[str, list[dict[str, str]]] = {}
        for record in read_metadata(self.vqa_data):
            questions.setdefault(record["file_name"], []).append(record)
        chosen = [it for own in [own for own in questions.values() if len(own) >= 8][:3] for it in own[:8]]
        sides = self.seeing(self.vqa_data, random.Random(0).sample(chosen, len(chosen)), 12)
        return Workload("examples/s", {"PEFT f32": Floor(8, 0.4), "PEFT bf16": Floor(6)}, sides)

    def latex(self) -> Workload | None:
        if not self.latex_data:
            return None
        formulas = read_metadata(self.latex_data)[:24]
        records = [
            {"file_name": it["file_name"], "prompt": "Write the LaTeX.", "completion": it["text"]} for it in formulas
        ]
        return Workload("examples/s", {"PEFT f32": Floor(1.4)}, self.seeing(self.latex_data, records, 6))

    def decode(self) -> Workload:
        flags = [*self.adapted(), "--prompt", PROMPT, "--max-tokens", str(DECODED_TOKENS)]
        sides: Sides = {"exact": self.decoding(), "PEFT f32": partial(generate, [*PEFT, "generate", *flags])}
        return Workload("tokens/s", {"PEFT f32": Floor(2.0), "llama.cpp": Floor(1.0)}, sides | self.llama_cpp("f16"))

    def decode_q8_0(self) -> Workload:
        sides = {"exact": self.decoding("--quantize", "q8_0")}
        return Workload("tokens/s", {"llama.cpp": Floor(0.95)}, sides | self.llama_cpp("q8_0"))

    def decoding(self, *extra: str) -> Callable[[], Sample]:
        flags = [*self.adapted(), "--prompt", PROMPT, "--max-tokens", str(DECODED_TOKENS), *extra]
        return partial(generate, [self.lora, "generate", *flags, "--temperature", "0", "--raw", "--json"])

    def adapted(self) -> list[str]:
        """The flags of a model with an adapter that was trained with the command's defaults."""
        adapter = self.scratch / "adapter"
        if not adapter.exists():
            data = write_tokens(self.scratch / "short.jsonl", [(0, 16)])
            flags = ["--model", SMOL, "--data", str(data), "--target", "all-linear", *ADAPTER, "--steps", "1"]
            lora_train(self.lora, flags, adapter)
        return ["--model", SMOL, "--adapter", str(adapter)]

    def default_precision(self) -> str:
        return str(tomllib.loads(Path(self.adapted()[-1], "run.toml").read_text())["precision"])

    def test_scores(self, data: Path, metric: str, sides: list[str]) -> dict[str, float]:
        """The score of the adapter that each side has trained last."""
        command = [self.lora, "eval", "--data", str(data), "--json", "--adapter"]
        return {it: json.loads(run([*command, str(self.scratch / it)]).stdout)[metric] for it in sides}

    def llama_cpp(self, dtype: str) -> Sides:
        if not shutil.which("llama-completion"):
            print("llama-completion is not on the path, so llama.cpp is left out", file=sys.stderr)
            return {}
        base, adapter = str(self.scratch / f"base-{dtype}.gguf"), str(self.scratch / f"adapter-{dtype}.gguf")
        run([self.lora, "export", "--model", SMOL, "--dtype", dtype, "--out", base])
        run([self.lora, "export", *self.adapted(), "--adapter-only", "--out", adapter])

        def once() -> Sample:
            command = ["llama-completion", "-m", base, "--lora", adapter, "-p", PROMPT, "-n", str(DECODED_TOKENS)]
            finished = run([*command, "--temp", "0", "-no-cnv", "-c", "512", "-t", str(os.cpu_count())])
            milliseconds = sum(map(float, re.findall(r"eval time =\s*([\d.]+) ms", finished.stderr)))
            tokens = 1 + int(re.findall(r"eval time =.*?/\s*(\d+) runs", finished.stderr)[-1])
            return Sample(1000 * tokens / milliseconds, finished.peak_bytes)

        return {"llama.cpp": once}


def read_metadata(folder: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]


def generate(command: list[str]) -> Sample:
    finished = run(command)
    report = json.loads(finished.stdout)
    return Sample(report["tokens"] / report["seconds"], finished.peak_bytes)


def measure(name: str, workload: Workload, rounds: int) -> dict[str, Sample]:
    """Each side's median rate and highest peak."""
    samples: dict[str, list[Sample]] = {side: [] for side in workload.sides}
    for _ in range(rounds):
        for side, once in workload.sides.items():
            sample = once()
            samples[side].append(sample)
            print(
                f"{name}, {side}: {sample.rate:.2f} {workload.unit}, {sample.peak_bytes / 1e6:.0f} MB", file=sys.stderr
            )
    return {
        side: Sample(statistics.median(each.rate for each in taken), max(each.peak_bytes for each in taken))
        for side, taken in samples.items()
    }


def floor_of(name: str, workload: Workload, rival: str) -> Floor:
    floor, kind = workload.floors.get(rival, Floor(1.0)), processor_kind()
    if rival == ("PEFT bf16" if kind == "bf16" else "PEFT f32"):
        return Floor(FLOORS[kind].get(name, floor.least_speed), floor.most_memory)
    return floor


def report(name: str, workload: Workload, results: dict[str, Sample]) -> tuple[list[str], bool]:
    """A row for each precision and rival, and whether the floors hold."""
    precisions, rivals = [it for it in results if it in PRECISIONS], [it for it in results if it not in PRECISIONS]
    rows, all_hold = [], True
    for precision, rival in product(precisions, rivals):
        ours, theirs, floor = results[precision], results[rival], floor_of(name, workload, rival)
        speed, memory = ours.rate / theirs.rate, ours.peak_bytes / theirs.peak_bytes
        cells = [name, precision, rival, f"{ours.rate:.3g} / {theirs.rate:.3g} {workload.unit}", f"{speed:.2f}×"]
        cells += [f"{ours.peak_bytes / 1e6:.0f} / {theirs.peak_bytes / 1e6:.0f} MB", f"{memory:.2f}×", ""]
        if precision == precisions[0]:
            verdicts = [(floor.least_speed, speed >= floor.least_speed)]
            verdicts += [(floor.most_memory, memory <= floor.most_memory)] if floor.most_memory else []
            cells[-1] = ", ".join(f"{bound}× {'met' if holds else 'MISSED'}" for bound, holds in verdicts)
            all_hold &= all(holds for _, holds in verdicts)
        rows.append(f"| {' | '.join(cells)} |")
    return rows, all_hold


def main() -> int:
    workloads: dict[str, Callable[[Bench], Workload | None]]
    workloads = {"Fixed": Bench.fixed, "E2E": Bench.e2e, "ViT": Bench.vit, "Long": Bench.long, "Large": Bench.large}
    workloads |= {
        "Prompted": Bench.prompted,
        "MiniLM": Bench.minilm,
        "Flan-T5": Bench.flan_t5,
        "Whisper": Bench.whisper,
    }
    workloads |= {"VQA": Bench.vqa, "LaTeX": Bench.latex, "Rerank": Bench.rerank, "Distill": Bench.distill}
    workloads |= {"DPO": Bench.dpo, "GRPO": Bench.grpo, "Decode": Bench.decode, "Decode-q8_0": Bench.decode_q8_0}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=list(workloads))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    parser.add_argument(
        "--peer-types",
        nargs="+",
        choices=["bf16", "f32"],
        default=["bf16", "f32"] if processor_kind() == "bf16" else ["f32"],
        help="what the peer trains in; by default, bf16 too where the processor has it",
    )
    parser.add_argument("--default-only", action="store_true", help="train only at the command's default precision")
    parser.add_argument(
        "--e2e-data",
        type=Path,
        help="512 prompt and completion records of the E2E data set; by default, random tokens of like lengths",
    )
    parser.add_argument("--e2e-test", type=Path, help="further records, on which to score what the E2E workload trains")
    parser.add_argument("--xquad-data", type=Path, help="records of an anchor and a positive, for MiniLM and Rerank")
    parser.add_argument(
        "--fsdd-data", type=Path, help="a folder of clips with a metadata.jsonl, for the Whisper workload"
    )
    parser.add_argument("--vqa-data", type=Path, help="a folder of images with prompts and completions, for VQA")
    parser.add_argument("--latex-data", type=Path, help="a folder of formulas' images with their texts, for LaTeX")
    parser.add_argument("--pairs-data", type=Path, help="records of prompt, chosen and rejected, for the DPO workload")
    parser.add_argument("--pairs-test", type=Path, help="further such records, on which to score both sides")
    args = parser.parse_args()

    table = ["| Workload | Precision | Against | Speed, ours / theirs | Ratio | Peak memory | Ratio | Target |"]
    table, notes, all_hold = [*table, "|---" * 8 + "|"], [], True
    with tempfile.TemporaryDirectory() as scratch:
        data = args.e2e_data, args.xquad_data, args.fsdd_data, args.pairs_data, args.vqa_data, args.latex_data
        bench = Bench(args.lora or build_lora(), Path(scratch), *data, args.peer_types, [])
        default = bench.default_precision()
        bench.precisions.extend([default, *(it for it in PRECISIONS if it != default and not args.default_only)])
        for name in args.workloads:
            workload = workloads[name](bench)
            if not workload:
                notes.append(f"{name} is left out, since its data was not given.")
                continue
            rows, holds = report(name, workload, measure(name, workload, args.rounds))
            table += rows
            all_hold &= holds
            if name == "E2E" and args.e2e_test:
                losses = bench.test_scores(args.e2e_test, "loss", bench.precisions)
                notes += [f"E2E test loss, {precision}: {loss:.4f}" for precision, loss in losses.items()]
                all_hold &= max(losses.values()) - min(losses.values()) <= MOST_LOSS_GAP
            if name == "DPO" and args.pairs_test:
                shares = bench.test_scores(bench.pairs(args.pairs_test), "accuracy", list(workload.sides))
                notes += [f"DPO held-out accuracy, {side}: {share:.1%}" for side, share in shares.items()]
                all_hold &= max(shares.values()) - min(shares.values()) <= MOST_ACCURACY_GAP
    print("\n".join([*table, "", f"On {processor_name()}, `lora train` defaults to {default}.", *notes]))
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
