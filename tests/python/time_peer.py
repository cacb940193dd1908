"""PEFT's half of the benchmark for embeddings, rerankers, text to text and speech: one workload in one process.

Takes the flags of `lora train` that those workloads use, and prints the seconds of each step as JSON.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
from peers import Embeddings, Peer, Speech, TextToText, batches, read_records
from reference import train
from retrieving import Reranking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind in [("--model", str), ("--target", str), ("--data", Path), ("--lr", float), ("--language", str)]:
        parser.add_argument(flag, type=kind)
    for flag in ["--rank", "--alpha", "--batch-size", "--steps"]:
        parser.add_argument(flag, type=int)
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    args = parser.parse_args()
    records = read_records(args.data)
    tasks: dict[str, type[Peer]] = {"anchor": Embeddings, "query": Reranking, "path": Speech, "prompt": TextToText}
    task = next(task for field, task in tasks.items() if field in records[0])
    peer, targets = task(args.model, records), args.target if args.target == "all-linear" else args.target.split(",")
    config = peft.LoraConfig(r=args.rank, lora_alpha=args.alpha, target_modules=targets, **peer.adapter)
    is_narrow = args.dtype == "bf16"
    base = peer.base().to(torch.bfloat16 if is_narrow else torch.float32)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=is_narrow)
    # Whisper's features are made inside the loss, and must stay f32.
    base.forward = autocast(base.forward)
    model, starts = peft.get_peft_model(base, config).eval(), []

    def noting_the_time(batch: object) -> object:
        starts.append(time.perf_counter())
        return batch

    train(model, map(noting_the_time, batches(records, args.batch_size)[: args.steps]), peer.loss, args.lr)
    ends = [*starts[1:], time.perf_counter()]
    print(json.dumps({"steps": [{"seconds": end - start} for start, end in zip(starts, ends, strict=True)]}))


if __name__ == "__main__":
    main()
