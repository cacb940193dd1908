"""Compares question answering with transformers, PEFT and torchmetrics' SQuAD scorer.

Usage: python tests/python/check_qa.py PATH_TO_LORA [FILTER]
With QA_MODEL and QA_DATA set to a real checkpoint and a file in SQuAD's form, it also compares the answers to that.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from check_interop import Gaps, run_checks
from reference import MODELS, Lora, Options, load_base, random_adapter, train, train_flags, write_lines
from torchmetrics.functional.text import squad

LONGEST = 30
PLACES = ["sea", "old moon", "road", "rain"]
LR, STEPS, BATCH = 0.005, 6, 3


def questions() -> list[Options]:
    context = " ".join(f"A cat {number} sat on the {place}." for number, place in enumerate(PLACES * 2))
    answers = [{"text": [place], "answer_start": [context.rindex(place)]} for place in PLACES]
    return [{"question": f"Cat {4 + at}?", "context": context, "answers": own} for at, own in enumerate(answers)]


def flattened(path: Path) -> list[Options]:
    paragraphs = [paragraph for article in json.loads(path.read_text())["data"] for paragraph in article["paragraphs"]]
    return [
        {
            "question": asked["question"],
            "context": paragraph["context"],
            "answers": {key: [answer[key] for answer in asked["answers"]] for key in ["text", "answer_start"]},
        }
        for paragraph in paragraphs
        for asked in paragraph["qas"]
    ]


def windows(tokenizer: Any, record: Options, max_len: int, stride: int) -> list[tuple[Options, dict[int, Any]]]:
    """Each window's inputs, and the characters of each of its context's tokens."""
    cut = {"truncation": "only_second", "max_length": max_len, "stride": stride, "return_overflowing_tokens": True}
    encoded = tokenizer(record["question"].lstrip(), record["context"], return_offsets_mapping=True, **cut)
    return [
        (
            {name: torch.tensor([encoded[name][index]]) for name in tokenizer.model_input_names},
            {at: span for at, span in enumerate(offsets) if encoded.sequence_ids(index)[at] == 1},
        )
        for index, offsets in enumerate(encoded["offset_mapping"])
    ]


def answer(model: Any, tokenizer: Any, record: Options, max_len: int, stride: int) -> str:
    candidates = []
    for inputs, spans in windows(tokenizer, record, max_len, stride):
        output = model(**inputs)
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        pairs = [(first, last) for first in spans for last in range(first, first + LONGEST) if last in spans]
        candidates += [(starts[first] + ends[last], spans[first][0], spans[last][1]) for first, last in pairs]
    _, start, end = max(candidates, key=lambda candidate: candidate[0])
    return str(record["context"][start:end].lstrip())


def compare_answers(lora: Lora, job: list[object], records: list[Options], theirs: list[str]) -> Gaps:
    ours = lora.json("predict", *job)
    yield "other answers", sum(own["answer"] != other for own, other in zip(ours, theirs, strict=True))
    places = zip(ours, records, strict=True)
    yield "misplaced", sum(record["context"][own["start"] : own["end"]] != own["answer"] for own, record in places)
    given = [{"id": str(at), "prediction_text": text} for at, text in enumerate(theirs)]
    expected = squad(given, [{"id": str(at), "answers": record["answers"]} for at, record in enumerate(records)])
    scores = lora.json("eval", *job)
    for name, value in expected.items():
        yield f"{name} ({value.item():.3f})", abs(scores[name] - value.item() / 100)


def check_training(lora: Lora, name: str, work: Path) -> Gaps:
    records, tokenizer = questions(), hf.AutoTokenizer.from_pretrained(MODELS / name)
    tokenizer.model_input_names = ["input_ids", *(["token_type_ids"] if name == "bert" else [])]
    base = load_base(hf.AutoModelForQuestionAnswering, MODELS / name, num_labels=2)
    model = random_adapter(base, {"task_type": "QUESTION_ANS", "target_modules": r".*\.1\..*(query|value|q_lin|v_lin)"})
    model.save_pretrained(work / "start")
    examples = []
    for record in records:
        start = record["answers"]["answer_start"][0]
        end = start + len(record["answers"]["text"][0])
        for inputs, spans in windows(tokenizer, record, 48, 12):
            held = [at for at, span in spans.items() if span[1] > start and span[0] < end]
            is_whole = spans[min(spans)][0] <= start and end <= spans[max(spans)][1]
            first, last = (held[0], held[-1]) if is_whole else (0, 0)
            examples.append(inputs | {"start_positions": torch.tensor([first]), "end_positions": torch.tensor([last])})
    batches = ([examples[at : at + BATCH] for at in range(0, len(examples), BATCH)] * STEPS)[:STEPS]
    # PEFT's own wrapper would drop the token types.
    with torch.enable_grad():
        theirs = train(
            model.base_model, batches, lambda it, batch: torch.stack([it(**one).loss for one in batch]).mean(), LR
        )

    data = ["--data", write_lines(work / "data.jsonl", records), "--max-len", 48]
    job = ["--model", MODELS / name, "--adapter", work / "start", *data, "--doc-stride", 12]
    lora.run("train", *job, "--out", work / "ours", *train_flags(LR, BATCH, STEPS))
    ours = [json.loads(line)["loss"] for line in (work / "ours" / "metrics.jsonl").read_text().splitlines()]
    yield "loss / 10", max(abs(left - right) for left, right in zip(ours, theirs, strict=True)) / 10

    lora.run("merge", "--adapter", work / "ours", "--out", work / "merged")
    base = load_base(hf.AutoModelForQuestionAnswering, MODELS / name, num_labels=2)
    for flags, peer in [
        (["--adapter", work / "ours"], peft.PeftModel.from_pretrained(base, work / "ours").base_model),
        (["--model", work / "merged"], load_base(hf.AutoModelForQuestionAnswering, work / "merged")),
    ]:
        expected = [answer(peer, tokenizer, record, 48, 12) for record in records]
        yield from (
            (f"{flags[0]} {what}", gap) for what, gap in compare_answers(lora, [*flags, *data], records, expected)
        )


def check_real_model(lora: Lora, name: str, data: Path, _: Path) -> Gaps:
    model, tokenizer = load_base(hf.AutoModelForQuestionAnswering, name), hf.AutoTokenizer.from_pretrained(name)
    records = flattened(data)
    theirs = [answer(model, tokenizer, record, 384, 128) for record in records]
    yield from compare_answers(lora, ["--model", name, "--data", data], records, theirs)


def checks(lora: Lora) -> dict[str, Callable[[Path], Gaps]]:
    found: dict[str, Callable[[Path], Gaps]] = {
        name: partial(check_training, lora, name) for name in ["bert", "distilbert", "roberta"]
    }
    if "QA_MODEL" in os.environ:
        found["real"] = partial(check_real_model, lora, os.environ["QA_MODEL"], Path(os.environ["QA_DATA"]))
    return found


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
