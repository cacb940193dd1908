"""PEFT's half of the benchmark: one workload in one process, written as PEFT's documentation would have it.

Takes the flags of `lora` that the workloads use, and prints the same figures as JSON.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image

Batch = dict[str, torch.Tensor]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def text_batches(args: argparse.Namespace) -> Callable[[int], Batch]:
    load: Any = functools.cache(lambda: transformers.AutoTokenizer.from_pretrained(args.model))

    def tokenize(record: dict[str, Any]) -> tuple[list[int], list[int]]:
        if "input_ids" in record:
            return record["input_ids"], record.get("labels", record["input_ids"])
        tokenizer = load()
        prompt = tokenizer(record["prompt"]).input_ids
        completion = [*tokenizer(record["completion"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        return prompt + completion, [-100] * len(prompt) + completion

    examples = [tokenize(json.loads(line)) for line in args.data.read_text().splitlines()]

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        longest = max(map(len, rows))
        return torch.tensor([row + [filler] * (longest - len(row)) for row in rows])

    def batch(step: int) -> Batch:
        chosen = examples[step * args.batch_size : (step + 1) * args.batch_size]
        return {
            "input_ids": padded([ids for ids, _ in chosen], 0),
            "attention_mask": padded([[1] * len(ids) for ids, _ in chosen], 0),
            "labels": padded([labels for _, labels in chosen], -100),
        }

    return batch


def image_batches(args: argparse.Namespace, classes: list[str]) -> Callable[[int], Batch]:
    processors: Any = transformers.AutoImageProcessor
    processor = processors.from_pretrained(args.model)
    files = sorted(args.data.glob("*/*.png"))

    def batch(step: int) -> Batch:
        chosen = files[step * args.batch_size : (step + 1) * args.batch_size]
        pixels = processor([Image.open(file) for file in chosen], return_tensors="pt").pixel_values
        return {"pixel_values": pixels, "labels": torch.tensor([classes.index(file.parent.name) for file in chosen])}

    return batch


def question_batches(args: argparse.Namespace) -> Callable[[int], Batch]:
    """Each answer is supervised up to the token that ends it."""
    processors: Any = transformers.AutoProcessor
    processor = processors.from_pretrained(args.model, size={"longest_edge": args.image_size})
    records = [json.loads(line) for line in (args.data / "metadata.jsonl").read_text().splitlines()]

    def batch(step: int) -> Batch:
        chosen = [records[(step * args.batch_size + at) % len(records)] for at in range(args.batch_size)]
        asked = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": it["prompt"]}]}] for it in chosen
        ]
        answers = [f" {it['completion']}{processor.tokenizer.eos_token}" for it in chosen]
        prompts = processor.apply_chat_template(asked, add_generation_prompt=True)
        images = [[Image.open(args.data / it["file_name"]).convert("RGB")] for it in chosen]
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        inputs = processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")
        labels = torch.full_like(inputs.input_ids, -100)
        for row, (end, answer) in enumerate(zip(inputs.attention_mask.sum(1), answers, strict=True)):
            start = end - len(processor.tokenizer(answer).input_ids)
            labels[row, start:end] = inputs.input_ids[row, start:end]
        return {**inputs, "labels": labels}

    return batch


def train(args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    targets = args.target if args.target == "all-linear" else args.target.split(",")
    config = LoraConfig(r=args.rank, lora_alpha=args.alpha, target_modules=targets)
    base: Any
    if args.image_size:
        base = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=DTYPES[args.dtype])
        config.target_modules = r".*text_model.*_proj"
        batch = question_batches(args)
    elif args.data.is_dir():
        classes = sorted(folder.name for folder in args.data.iterdir())
        base = transformers.AutoModelForImageClassification.from_pretrained(
            args.model, dtype=DTYPES[args.dtype], num_labels=len(classes), ignore_mismatched_sizes=True
        )
        config.modules_to_save = ["classifier"]
        batch = image_batches(args, classes)
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype], use_cache=False)
        batch = text_batches(args)
    if args.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(base, config).to(args.device).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=args.lr, weight_decay=0.0)

    def update(step: int) -> dict[str, float]:
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bf16"):
            loss = model(**{name: value.to(args.device) for name, value in batch(step).items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item(), "seconds": time.perf_counter() - start}

    return {"steps": [update(step) for step in range(args.steps)]}


def generate(args: argparse.Namespace) -> dict[str, Any]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model: Any = PeftModel.from_pretrained(base, args.adapter).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt")
    model.generate(**prompt, max_new_tokens=2, do_sample=False)
    start = time.perf_counter()
    ids = model.generate(**prompt, max_new_tokens=args.max_tokens, do_sample=False)[0, prompt.input_ids.shape[1] :]
    return {"seconds": time.perf_counter() - start, "tokens": len(ids), "text": tokenizer.decode(ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "generate"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--dtype", choices=list(DTYPES), default="f32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpointing", action="store_true")
    for flag in ["--model", "--adapter", "--target", "--prompt"]:
        parser.add_argument(flag)
    for flag in ["--rank", "--alpha", "--batch-size", "--steps", "--max-tokens", "--image-size"]:
        parser.add_argument(flag, type=int)
    args = parser.parse_args()
    print(json.dumps(train(args) if args.command == "train" else generate(args)))


if __name__ == "__main__":
    main()
