"""Follows TRL's GKD trainer step for step, on the data's answers and on the student's own.

For the latter, TRL is given the answers that `lora` sampled.

Usage: python tests/python/check_distillation.py PATH_TO_LORA [FILTER]
"""

import importlib
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from check_interop import Gaps, run_checks
from check_objectives import REWARD, gaps, lines, train
from peers import padded
from reference import (
    IGNORED,
    MODELS,
    Lora,
    Options,
    Record,
    load_decoder,
    random_adapter,
    token_records,
    train_flags,
    write_lines,
)
from trl_runs import LR, MODEL, START, STEPS, Run, pair, policy, run

gkd = importlib.import_module("trl.experimental.gkd")
BATCH_SIZE = 3


def collated(records: list[Record]) -> Options:
    return {
        "input_ids": padded([record["input_ids"] for record in records], 0),
        "attention_mask": padded([[1] * len(record["input_ids"]) for record in records], 0),
        "labels": padded([record["labels"] for record in records], IGNORED),
    }


def teacher_in(work: Path, model: str) -> Any:
    """Leaves an adapter that takes it far from the student."""
    teacher = random_adapter(load_decoder(MODELS / model), {"target_modules": "all-linear"}, spread=0.3)
    teacher.save_pretrained(work / "teacher")
    return teacher


def distilled(records: list[Record], teacher: Any, beta: float) -> Run:
    settings = {"per_device_train_batch_size": BATCH_SIZE, "lmbda": 0.0, "beta": beta}
    with torch.enable_grad():
        return run(
            gkd.GKDConfig, gkd.GKDTrainer, records, settings, policy(), teacher_model=teacher, data_collator=collated
        )


def check_forward(lora: Lora, model: str, work: Path) -> Gaps:
    records, teacher = token_records(9), teacher_in(work, model)
    train(lora, records, BATCH_SIZE, work, "--teacher", work / "teacher")
    yield from gaps(distilled(records, teacher, beta=0.0), work)


def check_on_policy(lora: Lora, work: Path) -> Gaps:
    prompts, teacher = [{"prompt": pair(index, "chats")["prompt"]} for index in range(6)], teacher_in(work, "llama3")
    job = ["--model", MODEL, "--data", write_lines(work / "data.jsonl", prompts), "--max-tokens", 24]
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(MODEL)
    records = []
    for step in range(1, STEPS + 1):
        # GRPO shares the sampler, so at a rate of 0 its first answer to each prompt is the one that this step takes.
        log, now = work / f"answers-{step}.jsonl", work / "ours" if step > 1 else START
        recorder = ["--reward", "program:" + shlex.join([sys.executable, "-S", "-c", REWARD, str(log)])]
        probe = [*train_flags(0, BATCH_SIZE, step), "--generations", 2, "--no-gradient-check"]
        lora.run("train", *job, "--adapter", now, *recorder, *probe, "--out", work / f"probe-{step}")
        for answer in lines(log)[-2 * BATCH_SIZE :: 2]:
            prompt = tokenizer.apply_chat_template(answer["prompt"], add_generation_prompt=True)["input_ids"]
            written = answer["generated_ids"]
            records.append({"input_ids": prompt + written, "labels": [IGNORED] * len(prompt) + written})
        taught = ["--adapter", START, "--teacher", work / "teacher", *train_flags(LR, BATCH_SIZE, step)]
        lora.run("train", *job, *taught, "--resume", "--out", work / "ours")
    yield from gaps(distilled(records, teacher, beta=1.0), work)


def checks(lora: Lora) -> dict[str, Callable[[Path], Gaps]]:
    forward: dict[str, Callable[[Path], Gaps]] = {
        f"from {model}": partial(check_forward, lora, model) for model in ["llama", "llama3"]
    }
    return forward | {"on-policy": partial(check_on_policy, lora)}


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
