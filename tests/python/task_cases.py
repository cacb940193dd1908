"""The tiny checkpoints and data sets on which each task is compared with PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peers import Classes, Embeddings, Images, Labels, Numbers, Peer, Speech, Tags, TextToText, batches, read_records
from reference import FIXTURES, MODELS, Options, random_adapter, train, train_flags

TASKS = FIXTURES / "tasks"
LR, BATCH_SIZE, STEPS = 0.005, 3, 6
TRAINING = train_flags(LR, BATCH_SIZE, STEPS)
PEERS: dict[str, type[Peer]] = {
    "pairs.jsonl": Classes,
    "labels.jsonl": Labels,
    "numbers.jsonl": Numbers,
    "tags.conll": Tags,
    "triplets.jsonl": Embeddings,
    "repeats.jsonl": Embeddings,
    "rewritings.jsonl": TextToText,
    "clips": Speech,
    "images": Images,
}


@dataclass
class Case:
    model: str
    data: str
    targets: str = "all-linear"
    max_len: int | None = None
    dora: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}-{Path(self.data).stem}" + ("" if self.targets == "all-linear" else f"-{self.targets}")

    @property
    def flags(self) -> list[object]:
        return [
            *(["--max-len", self.max_len] if self.max_len else []),
            # A checkpoint of sentence-transformers would stay an embedder.
            *(["--task", "regress"] if self.data == "numbers.jsonl" and self.model in ["mpnet", "modernbert"] else []),
            *(["--language", "en"] if self.data == "clips" else []),
        ]

    def class_names(self, peer: Peer) -> list[object]:
        """PEFT saves a head without them."""
        return ["--class-names", ",".join(peer.labels)] if len(peer.labels) > 1 else []

    def records(self) -> list[Options]:
        return read_records(TASKS / self.data)

    def peer(self, model: Path | None = None) -> Peer:
        return PEERS[self.data](model or MODELS / self.model, self.records(), self.max_len)

    def start(self, peer: Peer) -> Any:
        torch.manual_seed(0)
        targets = self.targets if self.targets == "all-linear" else self.targets.split(",")
        return random_adapter(
            peer.base(), {**peer.adapter, "target_modules": targets, "use_dora": self.dora}, spread=0.05
        )

    def steps(self, peer: Peer, model: Any) -> list[float]:
        with torch.enable_grad():
            return train(model, (batches(self.records(), BATCH_SIZE) * STEPS)[:STEPS], peer.loss, LR)


ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
# `cargo test` has these too, through fixtures.
FIXED = [
    Case("bert", "pairs.jsonl", max_len=21),
    Case("distilbert", "labels.jsonl"),
    Case("xlm-roberta", "numbers.jsonl"),
    Case("modernbert", "tags.conll"),
    Case("mpnet", "triplets.jsonl"),
    Case("modernbert", "repeats.jsonl"),
    Case("qwen3", "pairs.jsonl"),
    Case("t5", "rewritings.jsonl", "q,v,relative_attention_bias"),
    Case("flan-t5", "rewritings.jsonl"),
    Case("whisper", "clips"),
    Case("resnet", "images", "convolution"),
    Case("dinov2", "images"),
]
FURTHER = [
    *(
        Case(model, data, max_len=40)
        for model in ENCODERS
        for data in ["pairs.jsonl", "labels.jsonl", "numbers.jsonl", "tags.conll"]
    ),
    # Long enough that no two passages are cut to the same tokens, which would make them one.
    *(Case(model, "triplets.jsonl", max_len=62) for model in ENCODERS[:4]),
    *(
        Case(model, data, max_len=40)
        for model in ["llama", "gpt2"]
        for data in ["pairs.jsonl", "labels.jsonl", "numbers.jsonl"]
    ),
    Case("t5", "rewritings.jsonl", max_len=12),
    Case("flan-t5", "rewritings.jsonl", "k,o,wi_0,lm_head", dora=True),
    Case("whisper", "clips", "q_proj,v_proj"),
    Case("dinov2", "images", "projection,q_proj,fc2"),
]
CASES = list({case.name: case for case in [*FURTHER, *FIXED]}.values())
