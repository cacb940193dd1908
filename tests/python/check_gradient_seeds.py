"""Starts a run on every tiny model under many seeds and settings. The check of the first gradient must refuse none.

Usage: python tests/python/check_gradient_seeds.py PATH_TO_LORA [--seeds N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
Data = list[tuple[str, list[str]]]

TEXTS: Data = [
    ("tasks/pairs.jsonl", []),
    ("tasks/labels.jsonl", []),
    ("tasks/numbers.jsonl", []),
    ("tasks/tags.conll", []),
]
DATA: dict[str, Data] = {
    **dict.fromkeys(["bert", "distilbert", "modernbert", "roberta", "xlm-roberta"], TEXTS),
    **dict.fromkeys(["dinov2", "resnet", "vit"], [("tasks/images", [])]),
    **dict.fromkeys(["t5", "flan-t5"], [("tasks/rewritings.jsonl", [])]),
    "mpnet": [("tasks/triplets.jsonl", [])],
    "whisper": [("tasks/clips", [])],
}
OF_DECODERS: Data = [("peft/train.jsonl", [])] * 3 + [
    ("preferences/dpo-texts.jsonl", ["--objective", it]) for it in ["dpo", "orpo"]
]
SETTINGS = [
    [],
    ["--dropout", "0.2"],
    ["--dtype", "bf16"],
    ["--dora"],
    ["--precision", "exact", "--checkpointing"],
    ["--dtype", "f16", "--dropout", "0.1"],
    ["--base-dropout"],
]


def refusal(lora: Path, model: str, seed: int) -> str | None:
    has_tokenizer = (FIXTURES / "models" / model / "tokenizer.json").exists()
    choices = DATA.get(model, OF_DECODERS if has_tokenizer else OF_DECODERS[:1])
    (data, own), settings = choices[seed % len(choices)], SETTINGS[seed % len(SETTINGS)]
    with tempfile.TemporaryDirectory() as out:
        flags = ["--model", FIXTURES / "models" / model, "--data", FIXTURES / data, "--out", out, "--seed", seed]
        command = [lora, "train", *flags, "--steps", 1, "--batch-size", 2, "--threads", 1, *own, *settings]
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    is_sound = run.returncode == 0 and "could not be checked" not in run.stderr
    return None if is_sound else json.dumps([model, seed, data, settings, run.stderr.split("error")[-1][:200]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lora", type=Path)
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    models = sorted({it.name for it in (FIXTURES / "models").iterdir()} - {"convnet", "pickles"})
    runs = [(model, seed) for model in models for seed in range(arguments.seeds)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        refusals = [it for it in pool.map(lambda run: refusal(arguments.lora, *run), runs) if it]
    print(*refusals, f"{len(refusals)} of {len(runs)} runs on {len(models)} models were refused", sep="\n")
    sys.exit(bool(refusals))


if __name__ == "__main__":
    main()
