"""Follows sentence-transformers step for step with each loss of embedders and rerankers, and loads merged models in it.

Usage: python tests/python/check_retrieval.py PATH_TO_LORA [FILTER]
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from check_interop import Gaps, load_in_peft, run_checks
from check_objectives import lines
from peers import Embeddings, Peer, batches
from reference import MODELS, Lora, Options, random_adapter, train, train_flags, write_lines
from retrieving import (
    NESTED_SIZES,
    Matryoshka,
    Reranking,
    ScoredPairs,
    cross_encoder,
    like_embedding_gemma,
    like_qwen3_embedding,
)

LR, BATCH_SIZE, STEPS = 0.005, 4, 6
WORDS = "cat dog film park music red green blue one two three mat".split()
PAIRS = [
    {"anchor": f"what is the {word}?", "positive": f"the {word} is good" + ", and the dog ran" * (index % 4)}
    for index, word in enumerate(WORDS)
]
SCORED = [{"sentence1": it["anchor"], "sentence2": it["positive"], "score": at % 5 / 4} for at, it in enumerate(PAIRS)]
LABELLED = [
    {"query": PAIRS[at // 3]["anchor"], "passage": it["positive"], "label": int(at % 3 == 1)}
    for at, it in enumerate(PAIRS)
]


@dataclass(frozen=True)
class Case:
    peer: type[Peer]
    model: Callable[[Path], Path]
    records: list[Options]
    flags: tuple[object, ...] = ()
    # Into how many accumulated batches each step is split.
    parts: int = 1


def tiny(name: str) -> Callable[[Path], Path]:
    return lambda _: MODELS / name


CASES = {
    "CoSENT": Case(ScoredPairs, tiny("mpnet"), SCORED),
    "Matryoshka": Case(Matryoshka, tiny("mpnet"), PAIRS, ("--matryoshka-dims", ",".join(map(str, NESTED_SIZES)))),
    "accumulated": Case(Embeddings, tiny("mpnet"), PAIRS, parts=2),
    "reranker with labels": Case(Reranking, cross_encoder, LABELLED),
    "reranker with positives": Case(Reranking, cross_encoder, PAIRS),
    "like Qwen3-Embedding": Case(Embeddings, like_qwen3_embedding, PAIRS),
    "through a chat template": Case(Embeddings, partial(like_qwen3_embedding, as_chat=True), PAIRS),
    "like EmbeddingGemma": Case(Embeddings, like_embedding_gemma, PAIRS),
}


def check(lora: Lora, case: Case, work: Path) -> Gaps:
    folder, records, (start, ours) = case.model(work / "base"), case.records, (work / "start", work / "ours")
    peer, data = case.peer(folder, records), write_lines(work / "data.jsonl", records)
    model = random_adapter(peer.base(), {**peer.adapter, "target_modules": "all-linear"}, spread=0.05)
    model.save_pretrained(start)
    job = ["--model", folder, "--adapter", start, "--data", data, *case.flags]
    scores = lora.json("eval", *job)
    for name, value in peer.metrics(model, records).items():
        yield name, abs(scores[name] - value)

    steps = [*train_flags(LR, BATCH_SIZE // case.parts, STEPS), "--grad-accum", case.parts]
    lora.run("train", *job, "--out", ours, *steps)
    with torch.enable_grad():
        losses = train(model, (batches(records, BATCH_SIZE) * STEPS)[:STEPS], peer.loss, LR)
    both = zip(lines(ours / "metrics.jsonl"), losses, strict=True)
    # Their tolerance is ten times that of one loss.
    yield "steps / 10", max(abs(own["loss"] - theirs) for own, theirs in both) / 10
    trained = peer.loss(model, records[:BATCH_SIZE]).item()
    yield "to PEFT / 10", abs(peer.loss(load_in_peft(peer.base(), ours), records[:BATCH_SIZE]).item() - trained) / 10
    yield from merged_gaps(lora, case, work)


def merged_gaps(lora: Lora, case: Case, work: Path) -> Gaps:
    lora.run("merge", "--adapter", work / "ours", "--out", work / "merged", "--dtype", "f32")
    peer, pairs = case.peer(work / "merged", case.records), [list(it.values())[:2] for it in case.records]
    peer.base()
    for name, source in [("adapter", ["--adapter", work / "ours"]), ("merged", ["--model", work / "merged"])]:
        if isinstance(peer, Reranking):
            given = [it["value"] for it in lora.json("predict", *source, "--data", work / "data.jsonl")]
            expected = peer.whole.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
        else:
            assert isinstance(peer, Embeddings)
            texts = [second for _, second in pairs]
            given, expected = lora.json("embed", *source, *texts), peer.whole.encode(texts, convert_to_tensor=True)
        yield name, (torch.tensor(given) - expected).abs().max().item()


def check_plain_decoder(lora: Lora, name: str, work: Path) -> Gaps:
    """A checkpoint that writes text becomes one that sentence-transformers loads."""
    data = write_lines(work / "data.jsonl", PAIRS)
    lora.run("train", "--model", MODELS / name, "--data", data, "--out", work / "ours", *train_flags(LR, 4, STEPS))
    yield from merged_gaps(lora, Case(Embeddings, tiny(name), PAIRS), work)


def checks(lora: Lora) -> dict[str, Callable[[Path], Gaps]]:
    losses: dict[str, Callable[[Path], Gaps]] = {name: partial(check, lora, case) for name, case in CASES.items()}
    return losses | {f"plain {name}": partial(check_plain_decoder, lora, name) for name in ["llama", "qwen3", "gpt2"]}


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
