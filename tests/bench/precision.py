"""Shows how far `--precision fast` moves the gradient of real models from that of `exact`."""

import argparse
import json
import math
import sys
import tempfile
from array import array
from pathlib import Path

from measure import ADAPTER, SMOL, SMOLVLM, VIT, build_lora, lora_train, run, write_images

MOST_ERROR = 0.01


def first_moments(state: Path) -> list[float]:
    """After one step, AdamW's first moment is a tenth of the gradient."""
    with state.open("rb") as file:
        header, moments = json.loads(file.read(int.from_bytes(file.read(24)[16:], "little"))), array("f")
        for tensor in header["tensors"]:
            _values, first, _second = (file.read(4 * math.prod(tensor["shape"])) for _ in range(3))
            moments.frombytes(first)
    return moments.tolist()


def gradient_error(lora: str, model: str, job: list[str], scratch: Path) -> float:
    start = scratch / "start"
    # A new adapter's B is zero, which would leave A with no gradient.
    lora_train(lora, [*job, "--model", model, "--target", "all-linear", *ADAPTER, "--steps", "3"], start)

    def gradient(precision: str) -> list[float]:
        step = ["--adapter", str(start), "--steps", "1", "--clip", "0", "--precision", precision]
        run([lora, "train", *job, *step, "--out", str(scratch / precision), "--overwrite"])
        return first_moments(scratch / precision / "resume.state")

    fast, exact = gradient("fast"), gradient("exact")
    return math.dist(fast, exact) / math.hypot(*exact)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of records to train on")
    parser.add_argument("--images", type=Path, help="a folder of CLASS/image; by default, noise")
    parser.add_argument("--long-text", type=Path, help="prose, to try 2,048 tokens of it as one record")
    parser.add_argument("--clips", type=Path, help="a folder of clips with a metadata.jsonl, to try Whisper")
    parser.add_argument("--questions", type=Path, help="a folder of images with questions, to try SmolVLM")
    parser.add_argument("--lora", help="a built `lora`, instead of `cargo build --release`")
    args = parser.parse_args()
    lora, errors, pairs = args.lora or build_lora(), [], ["--batch-size", "2", "--data"]
    with tempfile.TemporaryDirectory() as scratch:
        images, long = args.images or write_images(Path(scratch, "images"), 8), Path(scratch, "long.jsonl")
        jobs = [("records", SMOL, [*pairs, str(args.text)]), ("images", VIT, [*pairs, str(images)])]
        if args.long_text:
            long.write_text(json.dumps({"text": args.long_text.read_text()[:20_000]}))
            jobs.append(("2,048 tokens", SMOL, ["--batch-size", "1", "--max-len", "2048", "--data", str(long)]))
        if args.clips:
            jobs.append(("clips", "openai/whisper-tiny", [*pairs, str(args.clips), "--language", "en"]))
        if args.questions:
            jobs.append(("questions", SMOLVLM, [*pairs, str(args.questions), "--image-size", "512"]))
        for name, model, job in jobs:
            errors.append(gradient_error(lora, model, job, Path(scratch)))
            print(f"{model}, {name}: the gradient differs by {errors[-1]:.2%} of its norm", flush=True)
    return 0 if max(errors) < MOST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
