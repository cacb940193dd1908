"""Takes each family that sees from PEFT to the `lora` command, back to PEFT, and merged to transformers.

Usage: python tests/python/check_vision.py PATH_TO_LORA [FILTER]
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from check_interop import Gaps, load_in_peft, load_merged, run_checks
from PIL import Image
from reference import Lora
from safetensors.torch import load_file
from seeing import SEEING, SHOWN, TRAINING, Seeing, encoded, loss, steps, write_records

NEW_TOKENS = 8


class Case:
    def __init__(self, lora: Lora, seeing: Seeing, work: Path) -> None:
        self.lora, self.seeing, self.base, self.data = lora, seeing, work / "base", work / "data"
        self.processor, self.rows = seeing.write(self.base), write_records(self.data)
        self.job = ["--model", self.base, "--data", self.data]

    def records(self, **options: Any) -> list[Any]:
        return [encoded(self.processor, row, self.data, **options) for row in self.rows]

    def loss_here(self, *flags: object) -> float:
        return float(self.lora.json("eval", *self.job, "--precision", "exact", *flags)["loss"])

    def in_peft(self, adapter: Path) -> Any:
        return load_in_peft(self.seeing.family.base(self.base), adapter)


def check_base(lora: Lora, seeing: Seeing, work: Path) -> Gaps:
    case = Case(lora, seeing, work)
    model, tokenizer = seeing.family.base(case.base), case.processor.tokenizer
    yield "loss", abs(case.loss_here() - loss(model, case.records()).item())
    for size, options in seeing.sizes.items():
        yield f"at {size}", abs(case.loss_here("--image-size", size) - loss(model, case.records(**options)).item())

    def greedy(inputs: Any) -> str:
        output = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=tokenizer.eos_token_id
        )
        return str(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    # In batches, and with earlier prompts in the cache.
    answers = lora.json("generate", *case.job, "--max-tokens", NEW_TOKENS, "--batch-size", 4, "--precision", "exact")
    pairs = zip(answers, case.records(answered=False)[: len(SHOWN)], strict=False)
    yield "texts", sum(own["generated"].strip(" \n\ufffd") != greedy(it).strip(" \n\ufffd") for own, it in pairs)


def check_steps(lora: Lora, seeing: Seeing, modules: list[str], work: Path) -> Gaps:
    case, start, ours, merged = Case(lora, seeing, work), work / "start", work / "ours", work / "merged"
    model, records = seeing.start(case.base, modules), case.records()
    model.save_pretrained(start)
    yield "loss", abs(case.loss_here("--adapter", start) - loss(model, records).item())
    lora.run("train", *case.job, "--adapter", start, "--out", ours, *TRAINING)
    losses = [json.loads(line)["loss"] for line in (ours / "metrics.jsonl").read_text().splitlines()]
    # Their tolerance is ten times that of one loss.
    yield "steps / 10", max(abs(own - theirs) for own, theirs in zip(losses, steps(model, records), strict=True)) / 10
    yield "back", abs(case.loss_here("--adapter", ours) - loss(case.in_peft(ours), records).item())

    targets = ["--target", ",".join(["all-linear", *modules])] if modules else []
    lora.run("train", *case.job, "--out", ours, *targets, "--rank", 3, "--checkpointing", "--overwrite", *TRAINING)
    reached = {part for name in load_file(ours / "adapter_model.safetensors") for part in name.split(".")}
    yield "targets", float(reached & {seeing.tower, seeing.connector} != set(modules))
    trained = case.loss_here("--adapter", ours)
    yield "to PEFT", abs(trained - loss(case.in_peft(ours), records).item())
    lora.run("merge", "--adapter", ours, "--out", merged, "--dtype", "f32")
    yield "merged", abs(trained - loss(load_merged(seeing.family.kind, merged), records).item())


def check_format(lora: Lora, seeing: Seeing, work: Path) -> Gaps:
    """The card's snippet and the merged folder's processor ask at the training's size, and with its system prompt."""
    case, ours, merged = Case(lora, seeing, work), work / "ours", work / "merged"
    sized = [flag for size in list(seeing.sizes)[:1] for flag in ["--image-size", size]]
    lora.run("train", *case.job, "--out", ours, *sized, "--system", "the dog", *TRAINING)
    image = case.data / case.rows[0]["images"][0]
    answer = lora.json(
        "generate", "--adapter", ours, "--image", image, "--prompt", "Your question", "--precision", "exact"
    )
    snippet = re.findall(r"```python\n(.*?)```", (ours / "README.md").read_text(), re.DOTALL)[0]
    names: dict[str, Any] = {"folder": str(ours), "image": Image.open(image), "print": lambda _: None}
    exec(snippet, names)
    yield "card", float(names["answer"].strip(" \n\ufffd") != answer["text"].strip(" \n\ufffd"))

    lora.run("merge", "--adapter", ours, "--out", merged, "--dtype", "f32")
    auto: Any = hf.AutoProcessor
    processor = auto.from_pretrained(merged)
    records = [encoded(processor, row, case.data) for row in case.rows]
    with torch.no_grad():
        theirs = loss(load_merged(seeing.family.kind, merged), records).item()
    yield "merged", abs(case.loss_here("--adapter", ours) - theirs)


def checks(lora: Lora) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, seeing in SEEING.items():
        connector = [seeing.connector] if seeing.connector else []
        adapted = {"text": [], "tower": [seeing.tower, *connector]} | ({"connector": connector} if connector else {})
        found[f"{name}, base"] = partial(check_base, lora, seeing)
        found |= {f"{name}, {part}": partial(check_steps, lora, seeing, modules) for part, modules in adapted.items()}
        found[f"{name}, format"] = partial(check_format, lora, seeing)
    return found


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
