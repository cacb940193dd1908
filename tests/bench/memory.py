"""Shows how the peak memory of `lora train` grows with steps and with length, and how near its estimate comes."""

import argparse
import os
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path

from measure import ADAPTER, SMOL, VIT, build_lora, lora_train, run, write_images, write_llama, write_tokens

# The share by which a peak may exceed what a flat or a straight line predicts.
SLACK = 0.03
MOST_ESTIMATE_ERROR = 0.25
# Of the weights. The rest is the adapter, the tokenizer and the logits that check the result.
MOST_WRITING_SHARE = 1.6


def grows_with_the_job(lora: str, scratch: Path) -> bool:
    def peak(lengths: list[int], steps: int) -> float:
        data = write_tokens(scratch / "data.jsonl", [(0, length) for length in lengths])
        flags = ["--model", SMOL, "--data", str(data), "--target", "all-linear", *ADAPTER, "--batch-size", "1"]
        megabytes = lora_train(lora, [*flags, "--steps", str(steps)], scratch / "out")[1].peak_bytes / 1e6
        print(f"{steps} steps of up to {max(lengths)} tokens: {megabytes:.0f} MB", flush=True)
        return megabytes

    # Lengths that differ from step to step are what would fragment the heap.
    rng = random.Random(0)
    varied = [64] + [rng.randint(8, 64) for _ in range(499)]
    is_flat = peak(varied, 500) <= peak(varied, 20) * (1 + SLACK)
    short, middle, long = (peak([length], 2) for length in (256, 1024, 2560))
    is_linear = long <= (short + (middle - short) * (2560 - 256) / (1024 - 256)) * (1 + SLACK)
    print(f"flat over steps: {is_flat}; no faster than the length: {is_linear}")
    return is_flat and is_linear


def is_estimated_well(lora: str, scratch: Path) -> bool:
    small = str(write_llama(scratch / "small"))
    data = {
        "1,024 tokens": write_tokens(scratch / "long.jsonl", [(0, 1024)] * 8),
        "256 tokens": write_tokens(scratch / "short.jsonl", [(0, 256)] * 8),
        "a shared start": write_tokens(scratch / "shared.jsonl", [(24, 24)] * 8, shared=160),
        "200,000 records": write_tokens(scratch / "many.jsonl", [(0, 64)] * 200_000),
        "images": write_images(scratch / "images", 8),
    }
    cases = [
        (small, "1,024 tokens", "--batch-size 8 --dropout 0"),
        (small, "1,024 tokens", "--batch-size 8 --dora --dropout 0"),
        (small, "1,024 tokens", "--batch-size 8 --dora --dropout 0.1"),
        (small, "1,024 tokens", "--batch-size 8 --rank 256"),
        (small, "1,024 tokens", "--batch-size 8 --rank 256 --dora --checkpointing"),
        (small, "200,000 records", "--batch-size 2"),
        (small, "256 tokens", "--batch-size 2 --dtype bf16"),
        (small, "1,024 tokens", "--batch-size 1 --dtype bf16"),
        (small, "1,024 tokens", "--batch-size 1 --dtype bf16 --checkpointing"),
        (SMOL, "256 tokens", "--batch-size 1 --dtype bf16"),
        (SMOL, "256 tokens", "--batch-size 2"),
        (SMOL, "256 tokens", "--batch-size 2 --dora --rank 64"),
        (SMOL, "1,024 tokens", "--batch-size 1 --checkpointing --quantize q4_0"),
        (SMOL, "a shared start", "--batch-size 8"),
        (VIT, "images", "--batch-size 4"),
    ]
    errors = []
    for model, name, flags in cases:
        job = ["--model", model, "--data", str(data[name]), "--target", "all-linear", "--steps", "2", *flags.split()]
        finished = run([lora, "train", *job, "--out", str(scratch / "out"), "--overwrite"])
        [(number, unit)] = re.findall(r"about ([\d.]+) ([MG])B at the peak", finished.stderr)
        expected, peak = float(number) * {"M": 1, "G": 1000}[unit], finished.peak_bytes / 1e6
        errors.append(expected / peak - 1)
        print(f"{Path(model).name}, {name}, {flags}: {expected:.0f} MB for {peak:.0f} ({errors[-1]:+.0%})", flush=True)
    return max(map(abs, errors)) <= MOST_ESTIMATE_ERROR


def is_lean_without_kernels(lora: str, scratch: Path) -> bool:
    """The path of GPUs, on the CPU."""

    def peak(kernels: str, tokens: int, *flags: str) -> float:
        data = write_tokens(scratch / "data.jsonl", [(0, tokens)])
        job = ["--model", SMOL, "--data", str(data), "--steps", "2", "--precision", "exact", *flags]
        os.environ["LORA_KERNELS"] = kernels
        lines, finished = lora_train(lora, job, scratch / "out")
        [estimate] = re.findall(r"about (.*?) at the peak", finished.stderr)
        memory = f"{finished.peak_bytes / 1e6:.0f} MB for an estimate of {estimate}"
        step = f"{lines[-1]['seconds']:.1f} s a step, last loss {lines[-1]['loss']:.5f}"
        print(f"{kernels or 'fused'}, {tokens} tokens {' '.join(flags)}: {memory}, {step}", flush=True)
        return finished.peak_bytes

    plain, small, long = (
        peak("plain", 32),
        peak("plain", 32, "--quantize", "q4_0"),
        peak("plain", 2048, "--checkpointing"),
    )
    return plain <= 2.3 * peak("", 32) and small <= 0.75 * plain and long < 2e9


def writes_in_slices(lora: str, scratch: Path) -> bool:
    """Nearly all of this model is two tables, which would each take its whole size in f32."""
    model, adapter = write_llama(scratch / "tables", 1_000_000), scratch / "adapter"
    size, data = (model / "model.safetensors").stat().st_size, write_tokens(scratch / "data.jsonl", [(0, 8)])
    lora_train(lora, ["--model", SMOL, "--data", str(data), "--steps", "1"], adapter)
    run([lora, "merge", "--adapter", str(adapter), "--out", str(scratch / "smol")])
    for path in (scratch / "smol").glob("tokenizer*"):
        shutil.copy(path, model)
    lora_train(lora, ["--model", str(model), "--data", str(data), "--target", "embed_tokens", "--steps", "1"], adapter)
    shares = []
    for command, dtype in [("merge", "bf16"), ("export", "f16")]:
        job = [lora, command, "--adapter", str(adapter), "--dtype", dtype, "--out", str(scratch / f"{command}.out")]
        shares.append(run(job).peak_bytes / size)
        print(f"{command}: {shares[-1] * size / 1e6:.0f} MB for a model of {size / 1e6:.0f}", flush=True)
    return max(shares) <= MOST_WRITING_SHARE


def main() -> int:
    checks = {"growth": grows_with_the_job, "estimate": is_estimated_well, "plain": is_lean_without_kernels}
    checks |= {"writing": writes_in_slices}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=list(checks), default=list(checks))
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    args = parser.parse_args()
    lora = args.lora or build_lora()
    with tempfile.TemporaryDirectory() as scratch:
        results = [checks[name](lora, Path(scratch)) for name in args.checks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
