"""Takes each newer decoder and rope type from PEFT to the `lora` command, back to PEFT, and merged to transformers.

Usage: python tests/python/check_families.py PATH_TO_LORA [FILTER]
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from check_interop import Gaps, load_in_peft, load_merged, run_checks
from families import FAMILIES, RECORDS, TRAINING, Family, loss, steps
from reference import IGNORED, MODELS, Lora, decoder_loss, train_flags, write_lines
from safetensors.torch import load_file

PROMPT = "the cat sat on the mat and the dog ran in the park, 12345"
NEW_TOKENS = 16
TEMPLATE = (
    "{% for it in messages %}<|turn|>{{ it.content }}<|done|>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
)


def with_tokenizer(folder: Path) -> Any:
    for file in (MODELS / "llama").glob("tokenizer*"):
        shutil.copy(file, folder)
    return hf.PreTrainedTokenizerFast.from_pretrained(folder)


def greedy_text(model: Any, tokenizer: Any) -> str:
    """With no cache, which a rope that follows the length would spoil."""
    ids, written = tokenizer(PROMPT).input_ids, list[int]()
    model(input_ids=torch.tensor([[3]]))
    while len(written) < NEW_TOKENS and tokenizer.eos_token_id not in written:
        written.append(int(model(input_ids=torch.tensor([ids + written])).logits[0, -1].argmax()))
    return str(tokenizer.decode(written, skip_special_tokens=True)).rstrip("\ufffd")


def loss_one_by_one(model: Any) -> float:
    """A rope that follows the length depends on the batch, and `eval` forms its own. The steps compare batches."""
    counts = [sum(label != IGNORED for label in record["labels"][1:]) for record in RECORDS]
    return sum(loss(model, [it]).item() * count for it, count in zip(RECORDS, counts, strict=True)) / sum(counts)


def check(lora: Lora, family: Family, work: Path) -> Gaps:
    base, (start, ours, merged) = family.write(work / "base"), (work / it for it in ["start", "ours", "merged"])
    job, tokenizer = ["--model", base, "--data", write_lines(work / "data.jsonl", RECORDS)], with_tokenizer(base)

    def loss_here(adapter: Path) -> float:
        return float(lora.json("eval", *job, "--adapter", adapter, "--batch-size", 1)["loss"])

    model = family.start(base)
    model.save_pretrained(start)
    yield "loss", abs(loss_here(start) - loss_one_by_one(model))
    asking = ["--prompt", PROMPT, "--raw", "--temperature", 0, "--max-tokens", NEW_TOKENS]
    text = lora.json("generate", "--model", base, "--adapter", start, *asking)["text"]
    yield "text", float(text.rstrip("\ufffd") != greedy_text(model, tokenizer))

    lora.run("train", *job, "--adapter", start, "--out", ours, "--checkpointing", *TRAINING)
    losses = [json.loads(line)["loss"] for line in (ours / "metrics.jsonl").read_text().splitlines()]
    # Their tolerance is ten times that of one loss.
    yield "steps / 10", max(abs(own - theirs) for own, theirs in zip(losses, steps(model), strict=True)) / 10
    yield "back", abs(loss_here(ours) - loss_one_by_one(load_in_peft(family.base(base), ours)))

    lora.run("train", *job, "--out", ours, "--target", "all-linear", "--rank", 3, "--overwrite", *TRAINING)
    trained = loss_here(ours)
    yield "to PEFT", abs(trained - loss_one_by_one(load_in_peft(family.base(base), ours)))
    yield "agreement", 1 - lora.json("merge", "--adapter", ours, "--out", merged, "--dtype", "f32")["agreement"]
    yield "merged", abs(trained - loss_one_by_one(load_merged(family.kind, merged)))
    before, after = (load_file(folder / "model.safetensors") for folder in [base, merged])
    untouched = [
        name for name in before if "proj" not in name and "mlp" not in name and "moe" not in name and "gate" not in name
    ]
    yield "rest", float(before.keys() != after.keys() or any((before[it] != after[it]).any() for it in untouched))


def check_new_tokens(lora: Lora, name: str, work: Path) -> Gaps:
    """PEFT grows the base by the adapter's tokenizer, and transformers stops at the token that ends a turn."""
    base, ours, merged = work / "base", work / "ours", work / "merged"
    shutil.copytree(MODELS / name, base)
    with_tokenizer(base)
    (work / "chat.jinja").write_text(TEMPLATE)
    chat = [{"role": "user", "content": "hello there"}, {"role": "assistant", "content": "the cat"}]
    data = write_lines(work / "data.jsonl", [{"messages": chat}])
    flags = ["--add-tokens", "<|turn|>,<|done|>", "--chat-template", work / "chat.jinja", *train_flags(0.02, 1, 60)]
    lora.run("train", "--model", base, "--data", data, "--out", ours, *flags)
    tokenizer: Any = hf.PreTrainedTokenizerFast.from_pretrained(ours)
    ids = tokenizer.apply_chat_template(chat).input_ids
    records = [{"input_ids": ids, "labels": ids}]
    expected = lora.json("eval", "--adapter", ours, "--data", write_lines(work / "ids.jsonl", records))["loss"]
    yield (
        "to PEFT",
        abs(
            expected
            - decoder_loss(peft.AutoPeftModelForCausalLM.from_pretrained(ours, dtype=torch.float32), records).item()
        ),
    )
    lora.run("merge", "--adapter", ours, "--out", merged, "--dtype", "f32")
    model = load_merged(hf.AutoModelForCausalLM, merged)
    yield "merged", abs(expected - decoder_loss(model, records).item())
    question = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    yield "stops", float(model.generate(**question, max_new_tokens=9)[0].tolist() != ids or ids[-1] != 321)


def checks(lora: Lora) -> dict[str, Any]:
    grown = {f"new tokens, {name}": partial(check_new_tokens, lora, name) for name in ["llama", "mistral", "gemma4"]}
    return {name: partial(check, lora, family) for name, family in FAMILIES.items()} | grown


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
