"""Takes each task and family from PEFT to the `lora` command, back to PEFT, and merged to transformers.

Usage: python tests/python/check_tasks.py PATH_TO_LORA [FILTER]
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from check_interop import Gaps, load_in_peft, load_merged, run_checks
from peers import Embeddings, TextToText
from reference import MODELS, Lora
from task_cases import CASES, TASKS, TRAINING, Case

ANSWER_TOKENS = 8


def check(lora: Lora, case: Case, work: Path) -> Gaps:
    peer, records, (start, ours, merged) = (
        case.peer(),
        case.records(),
        (work / it for it in ["start", "ours", "merged"]),
    )
    job = ["--model", MODELS / case.model, "--data", TASKS / case.data, *case.flags]
    model = case.start(peer)
    model.save_pretrained(start)
    from_peft = ["--adapter", start, *case.class_names(peer)]
    scores = lora.json("eval", *job, *from_peft)
    for name, value in {"loss": peer.loss(model, records).item(), **peer.metrics(model, records)}.items():
        yield name, abs(scores[name] - value)

    lora.run("train", *job, *from_peft, "--out", ours, *TRAINING)
    losses = [json.loads(line)["loss"] for line in (ours / "metrics.jsonl").read_text().splitlines()]
    # Their tolerance is ten times that of one loss.
    yield "steps / 10", max(abs(own - theirs) for own, theirs in zip(losses, case.steps(peer, model), strict=True)) / 10

    targets = ["--target", case.targets, "--rank", 3, "--overwrite"]
    lora.run("train", *job, "--out", ours, *targets, *TRAINING)
    loss, model = lora.json("eval", *job, "--adapter", ours)["loss"], load_in_peft(peer.base(), ours)
    yield "to PEFT", abs(loss - peer.loss(model, records).item())
    if isinstance(peer, TextToText) and not case.max_len:
        answers = lora.json("generate", "--adapter", ours, "--data", TASKS / case.data, "--max-tokens", ANSWER_TOKENS)
        # An answer that is cut inside a character ends before it.
        expected = [text.rstrip("\ufffd") for text in peer.answers(model, records, ANSWER_TOKENS)]
        yield "answers", float([it["generated"] for it in answers] != expected)

    lora.run("merge", "--adapter", ours, "--out", merged, "--dtype", "f32")
    peer = case.peer(merged)
    if isinstance(peer, Embeddings):
        yield "merged", abs(loss - peer.loss(peer.base(), records).item())
        texts = [record["anchor"] for record in records]
        vectors = torch.tensor(lora.json("embed", "--adapter", ours, *texts, *case.flags))
        yield "vectors", (peer.whole.encode(texts, convert_to_tensor=True) - vectors).abs().max().item()
    else:
        model = load_merged(peer.kind, merged)
        model.config.pad_token_id = getattr(peer.prepare, "pad_token_id", None)
        yield "merged", abs(loss - peer.loss(model, records).item())
    yield "merged here", abs(loss - lora.json("eval", "--model", merged, *job[2:])["loss"])


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, lambda lora: {case.name: partial(check, lora, case) for case in CASES}))
