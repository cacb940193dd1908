"""Trains SmolLM2-135M as an embedder here and in sentence-transformers, from one start and on the same batches.

Usage: python tests/python/check_real_retrieval.py PATH_TO_LORA XQUAD_FOLDER
"""

import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
from peers import Embeddings, batches, read_records
from reference import Lora, train, train_flags, write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
LR, BATCH_SIZE, STEPS, MAX_LEN = 5e-4, 12, 20, 96
BOUND = 0.02


def main(lora: Lora, data: Path, work: Path) -> int:
    records = read_records(data / "train.jsonl")
    records = random.Random(0).sample(records, BATCH_SIZE * STEPS)
    peer = Embeddings(MODEL, records, MAX_LEN)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", **peer.adapter)
    model: Any = peft.get_peft_model(peer.base(), config).eval()
    peer.whole.tokenizer.pad_token = peer.whole.tokenizer.eos_token
    model.save_pretrained(work / "start")
    train(model, batches(records, BATCH_SIZE), peer.loss, LR)
    model.save_pretrained(work / "theirs")

    job = ["--model", MODEL, "--max-len", MAX_LEN, "--adapter"]
    flags = ["--data", write_lines(work / "train.jsonl", records), *train_flags(LR, BATCH_SIZE, STEPS)]
    lora.run("train", *job, work / "start", *flags, "--out", work / "ours")
    scores = {
        side: lora.json("eval", *job, work / side, "--data", data / "test.jsonl")["mrr"]
        for side in ["start", "ours", "theirs"]
    }
    print(", ".join(f"{side} {mrr:.4f}" for side, mrr in scores.items()))
    return int(abs(scores["ours"] - scores["theirs"]) > BOUND)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Lora(Path(sys.argv[1])), Path(sys.argv[2]), Path(folder)))
