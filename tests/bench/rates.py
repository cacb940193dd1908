"""Holds the default rate and length of a run to the best of a sweep, on real data.

python tests/bench/rates.py LORA DATA --results rates.jsonl [--only e2e tickets] [--vary epochs]

DATA has the folders that docs/defaults.md names. Each run is added to the results, so the script goes on after a stop.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from measure import SMOLVLM, run

BOUND = 0.02
EPOCHS = [1, 2, 3, 5, 8]
DECODERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = (MINILM, "distilbert/distilbert-base-uncased")
TICKET = "Subject,Description"


@dataclass(frozen=True)
class Case:
    models: tuple[str, ...]
    train: str
    test: str
    flags: tuple[str, ...] = ()
    first_records: int | None = None


CASES = {
    "e2e": Case(DECODERS, "e2e/train.jsonl", "e2e/test.jsonl"),
    "e2e-100": Case(DECODERS[:1], "e2e/train.jsonl", "e2e/test.jsonl", first_records=100),
    "tickets": Case(
        DECODERS,
        "tickets/train.csv",
        "tickets/test.csv",
        ("--prompt-field", TICKET, "--completion-field", "Priority,Category"),
    ),
    "vqa-rad": Case((SMOLVLM,), "vqa-rad/train", "vqa-rad/test", ("--image-size", "512")),
    "im2latex": Case(
        (SMOLVLM,), "im2latex/train", "im2latex/test", ("--image-size", "512", "--instruction", "Write the LaTeX.")
    ),
    "pandalm": Case(DECODERS, "pandalm/train.jsonl", "pandalm/test.jsonl"),
    "tickets-classes": Case(
        ENCODERS,
        "tickets/train.csv",
        "tickets/test.csv",
        ("--task", "classify", "--text-field", TICKET, "--label-field", "Category"),
    ),
    "wnut17": Case(ENCODERS, "wnut17/train.conll", "wnut17/dev.conll"),
    "xquad-qa": Case(ENCODERS, "xquad/squad-train.json", "xquad/squad-test.json"),
    "xquad": Case((MINILM, "sentence-transformers/all-MiniLM-L12-v2"), "xquad/train.jsonl", "xquad/test.jsonl"),
    "fsdd": Case(("openai/whisper-tiny", "openai/whisper-base"), "fsdd/train", "fsdd/test", ("--language", "en")),
}


@dataclass(frozen=True)
class Bench:
    lora: str
    data: Path
    results: Path
    threads: int

    def training(self, name: str, model: str, folder: Path) -> list[str]:
        case = CASES[name]
        data = self.data / case.train
        if case.first_records:
            lines = data.read_text().splitlines(keepends=True)[: case.first_records]
            data = folder / "first.jsonl"
            data.write_text("".join(lines))
        return [self.lora, "train", "--model", model, "--data", str(data), *case.flags, "--json"]

    def defaults(self, name: str, model: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            plan = json.loads(run([*self.training(name, model, Path(folder)), "--dry-run"]).stdout)
        return plan["lr"], plan["epochs"]

    def loss(self, name: str, model: str, lr: float, epochs: float) -> float:
        key = {"case": name, "model": model, "lr": lr, "epochs": epochs}
        for line in self.results.read_text().splitlines() if self.results.exists() else []:
            if key.items() <= (known := json.loads(line)).items():
                return float(known["loss"])
        shared = ["--precision", "fast", "--threads", str(self.threads)]
        with tempfile.TemporaryDirectory() as folder:
            out, test = f"{folder}/adapter", str(self.data / CASES[name].test)
            settings = ["--lr", str(lr), "--epochs", str(epochs), "--no-gradient-check"]
            run([*self.training(name, model, Path(folder)), *settings, *shared, "--out", out])
            scores = json.loads(run([self.lora, "eval", "--adapter", out, "--data", test, *shared, "--json"]).stdout)
        with self.results.open("a") as results:
            results.write(json.dumps(key | {name: it for name, it in scores.items() if isinstance(it, float)}) + "\n")
        return float(scores["loss"])


def descend(values: list[float], start: float, loss: Callable[[float], float]) -> dict[float, float]:
    """Tries the neighbours of the best value so far, until it has been tried on both sides."""
    losses = {start: loss(start)}
    while True:
        best = values.index(min(losses, key=losses.__getitem__))
        untried = [value for value in values[max(best - 1, 0) : best + 2] if value not in losses]
        if not untried:
            return dict(sorted(losses.items()))
        losses |= {value: loss(value) for value in untried}


def sweep(bench: Bench, name: str, model: str, vary: str) -> bool:
    lr, epochs = bench.defaults(name, model)
    if vary == "lr":
        rates = [lr * 2.0**power for power in range(-6, 7)]
        default, losses = lr, descend(rates, lr, lambda other: bench.loss(name, model, other, epochs))
    else:
        lengths = sorted({*map(float, EPOCHS), epochs})
        default, losses = epochs, descend(lengths, epochs, lambda other: bench.loss(name, model, lr, other))
    excess = losses[default] / min(losses.values()) - 1
    tried = ", ".join(f"{value:g}: {loss:.4f}" for value, loss in losses.items())
    print(f"| {name} | {model.split('/')[1]} | {default:g} | {excess:.1%} | {tried} |", flush=True)
    return excess <= BOUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lora")
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--vary", choices=["lr", "epochs"], default="lr")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    bench = Bench(arguments.lora, arguments.data, arguments.results, arguments.threads)
    print("| Data | Model | Default | Above the best | Held-out loss |\n|---|---|---|---|---|")
    held = [sweep(bench, name, model, arguments.vary) for name in arguments.only for model in CASES[name].models]
    sys.exit(0 if all(held) else f"{held.count(False)} defaults are over {BOUND:.0%} above the best")


if __name__ == "__main__":
    main()
