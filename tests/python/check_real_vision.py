"""SmolVLM's real weights beside PEFT, on radiology questions and on formulas.

Usage: python tests/python/check_real_vision.py PATH_TO_LORA DATA [losses] [latex] [answers]
DATA has the folders vqa-rad and im2latex, each with train and test.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from reference import Lora, load_base, random_adapter, train_flags, write_lines
from seeing import encoded, loss

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_LOSS_GAP = 0.002
# PEFT's test loss after one epoch with the same settings, and how far above it ours may be.
PEFT_ON_LATEX, MOST_LATEX_GAP = 1.5108, 0.03


def losses(lora: Lora, data: Path, work: Path) -> bool:
    auto: Any = hf.AutoProcessor
    processor, folder, holds = auto.from_pretrained(MODEL), data.resolve() / "vqa-rad" / "test", True
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    targets = {"target_modules": r".*text_model.*_proj", "task_type": "CAUSAL_LM"}
    model = random_adapter(load_base(hf.AutoModelForImageTextToText, MODEL), targets, spread=0.02)
    model.save_pretrained(work / "adapter")
    for chosen, size in [(rows[::14], 512), (rows[::60], None)]:
        options: dict[str, Any] = {"size": {"longest_edge": size}} if size else {}
        records = [encoded(processor, row, folder, **options) for row in chosen]
        file = write_lines(work / "data.jsonl", ({**it, "file_name": str(folder / it["file_name"])} for it in chosen))
        job = ["--model", MODEL, "--data", file, *(["--image-size", size] if size else [])]
        with model.disable_adapter():
            of_base = loss(model, records).item()
        for theirs, adapter in [(of_base, []), (loss(model, records).item(), ["--adapter", work / "adapter"])]:
            ours = {it: lora.json("eval", *job, *adapter, "--precision", it)["loss"] for it in ["exact", "fast"]}
            print(
                f"size {size or 'default'}, {'adapter' if adapter else 'base'}: PEFT {theirs:.5f}, {ours}", flush=True
            )
            holds &= abs(ours["exact"] - theirs) <= MOST_LOSS_GAP
    # Rounding moves each token's loss by more than the bound, which is for the whole set.
    whole = ["eval", "--model", MODEL, "--data", folder, "--image-size", 512, "--precision"]
    exact, fast = (lora.json(*whole, it)["loss"] for it in ["exact", "fast"])
    print(f"all questions: {exact:.5f} exact, {fast:.5f} fast", flush=True)
    return holds and abs(fast - exact) <= MOST_LOSS_GAP


def latex(lora: Lora, data: Path, work: Path) -> bool:
    flags = [*train_flags(5e-4, 4, 40)[:-2], "--rank", 16, "--image-size", 512, "--instruction", "Write the LaTeX."]
    lora.run("train", "--model", MODEL, "--data", data / "im2latex" / "train", "--out", work / "latex", *flags)
    scores = lora.json("eval", "--adapter", work / "latex", "--data", data / "im2latex" / "test", "--compare-base")
    print(
        f"im2latex: from {scores['base']['loss']:.4f} to {scores['loss']:.4f} over {scores['tokens']} tokens",
        flush=True,
    )
    return bool(scores["loss"] <= PEFT_ON_LATEX + MOST_LATEX_GAP)


def answers(lora: Lora, data: Path, work: Path) -> bool:
    out, folder = work / "vqa", data / "vqa-rad"
    lora.run("train", "--model", MODEL, "--data", folder / "train", "--image-size", 512, "--epochs", 2, "--out", out)
    scores = lora.json("eval", "--adapter", out, "--data", folder / "test", "--generate", "--compare-base")
    print(f"vqa-rad: exact match from {scores['base']['exact_match']:.1%} to {scores['exact_match']:.1%}", flush=True)
    return bool(scores["exact_match"] > scores["base"]["exact_match"])


def main() -> int:
    checks = {check.__name__: check for check in [losses, latex, answers]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lora", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("only", nargs="*", default=list(checks))
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as work:
        return int(not all([checks[name](Lora(arguments.lora), arguments.data, Path(work)) for name in arguments.only]))


if __name__ == "__main__":
    sys.exit(main())
