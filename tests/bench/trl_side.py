"""TRL's half of the benchmark: DPO, GRPO or distillation with PEFT and no checkpointing, otherwise with TRL's defaults.

Takes the flags of `lora` that the workloads use, and prints the time of each step as JSON.
"""

import argparse
import importlib
import json
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from peft_side import text_batches
from safetensors.torch import load_file


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append({"seconds": time.perf_counter() - self.start})


def length(completions: list[list[dict[str, str]]], **_: Any) -> list[float | None]:
    return [len(answer[0]["content"]) for answer in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ["--model", "--objective", "--reward", "--teacher"]:
        parser.add_argument(flag)
    for flag in ["--data", "--adapter", "--out"]:
        parser.add_argument(flag, type=Path)
    for flag in ["--batch-size", "--steps", "--max-tokens"]:
        parser.add_argument(flag, type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    args = parser.parse_args()
    is_narrow, out = args.dtype == "bf16", args.out / f"TRL {args.dtype}"
    dtype = torch.bfloat16 if is_narrow else torch.float32

    settings: dict[str, Any] = {"use_cpu": True, "bf16": is_narrow, "gradient_checkpointing": False}
    settings |= {"report_to": "none"}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "max_steps": args.steps, "learning_rate": args.lr}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "output_dir": str(out)}
    clock, model = Clock(), transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    data = datasets.Dataset.from_list([json.loads(line) for line in args.data.read_text().splitlines()])
    parts: dict[str, Any] = {"train_dataset": data, "peft_config": peft.LoraConfig.from_pretrained(args.adapter)}
    parts["peft_config"].inference_mode = False
    config: Any
    trainer: Any
    if args.objective == "dpo":
        config = trl.DPOConfig(per_device_train_batch_size=args.batch_size, **settings)
        trainer = trl.DPOTrainer(model, args=config, callbacks=[clock], **parts)
    elif args.objective == "distill":
        gkd, batch = importlib.import_module("trl.experimental.gkd"), text_batches(args)
        config = gkd.GKDConfig(per_device_train_batch_size=args.batch_size, lmbda=0.0, beta=0.0, **settings)
        parts["train_dataset"] = data.add_column("index", list(range(len(data))))
        parts["data_collator"] = lambda records: batch(records[0]["index"] // args.batch_size)
        teacher = transformers.AutoModelForCausalLM.from_pretrained(args.teacher, dtype=dtype)
        trainer = gkd.GKDTrainer(model, teacher, args=config, callbacks=[clock], **parts)
    else:
        settings |= {"max_completion_length": args.max_tokens, "shuffle_dataset": False}
        config = trl.GRPOConfig(per_device_train_batch_size=8 * args.batch_size, **settings)
        trainer = trl.GRPOTrainer(model, reward_funcs=length, args=config, callbacks=[clock], **parts)
    peft.set_peft_model_state_dict(trainer.model, load_file(args.adapter / "adapter_model.safetensors"))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.model.save_pretrained(out)
    print(json.dumps({"steps": clock.steps}))


if __name__ == "__main__":
    main()
