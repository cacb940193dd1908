"""Shows how the peak memory of `lora train` changes with the number of steps and with the length of a sequence."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from measure import ADAPTER, SMOL, build_lora, lora_train, write_tokens

# The share by which a peak may exceed what a flat or a straight line predicts.
SLACK = 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    lora = parser.parse_args().lora or build_lora()

    def peak(lengths: list[int], steps: int) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            data = write_tokens(Path(scratch, "data.jsonl"), [(0, length) for length in lengths])
            flags = ["--model", SMOL, "--data", str(data), "--target", "all-linear", *ADAPTER, "--batch-size", "1"]
            megabytes = lora_train(lora, [*flags, "--steps", str(steps)], Path(scratch, "out"))[1].peak_bytes / 1e6
        print(f"{steps} steps of up to {max(lengths)} tokens: {megabytes:.0f} MB", flush=True)
        return megabytes

    # Lengths that differ from step to step are what would fragment the heap.
    rng = random.Random(0)
    varied = [64] + [rng.randint(8, 64) for _ in range(499)]
    is_flat = peak(varied, 500) <= peak(varied, 20) * (1 + SLACK)
    short, middle, long = (peak([length], 2) for length in (256, 1024, 2560))
    is_linear = long <= (short + (middle - short) * (2560 - 256) / (1024 - 256)) * (1 + SLACK)
    print(f"flat over steps: {is_flat}; no faster than the length: {is_linear}")
    return 0 if is_flat and is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
