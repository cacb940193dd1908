"""What the scripts share: PEFT as the reference, the cases to compare, and the way to run the command."""

import json
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = FIXTURES / "models"
DECODERS = ["llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2"]
IGNORED = -100
GROWN_VOCAB = 324

Record = dict[str, list[int]]
Options = dict[str, Any]

logging: Any = hf.logging
logging.set_verbosity_error()
logging.disable_progress_bar()


def decoder_options(decoder: str) -> dict[str, Options]:
    """Each of PEFT's LoRA options, spelt for one decoder."""
    if decoder == "gpt2":
        query, up, table, norm, layers = "c_attn", "c_fc", "wte", "ln_f", "h"
    else:
        query, up, table, norm, layers = "q_proj", "up_proj", "embed_tokens", "model.norm", "layers"
    pair = {"target_modules": [query, up]}
    return {
        "list": pair,
        "regex": {"target_modules": rf".*\.1\.(?!mlp).*\.{query}|.*\.0\..*{up}"},
        "all-linear": {"target_modules": "all-linear"},
        "exclude": {**pair, "exclude_modules": [f"1.mlp.{up}"]},
        "layers": {**pair, "layers_to_transform": [1], "layers_pattern": layers},
        "rank-pattern": {**pair, "rank_pattern": {f"0.mlp.{up}": 1, up: 3}},
        "alpha-pattern": {**pair, "alpha_pattern": {query: 9}},
        "rslora": {**pair, "use_rslora": True},
        "dora": {**pair, "use_dora": True},
        "bias-all": {**pair, "bias": "all"},
        "bias-lora-only": {**pair, "bias": "lora_only"},
        "lora-bias": {**pair, "lora_bias": True},
        "saved-norm": {**pair, "modules_to_save": [norm]},
        "saved-head": {**pair, "modules_to_save": ["lm_head"]},
        "saved-embedding": {**pair, "modules_to_save": [table]},
        "gaussian": {**pair, "init_lora_weights": "gaussian"},
        "embedding": {"target_modules": [table, query]},
        "dora-embedding": {"target_modules": [table], "use_dora": True},
        "head": {"target_modules": ["lm_head", query]},
        "grown": pair,
        "tokens": {**pair, "trainable_token_indices": [319, 5]},
        "tokens-by-layer": {**pair, "trainable_token_indices": {table: [319], "lm_head": [7, 319]}},
        "grown-tokens": {**pair, "trainable_token_indices": [323, 321]},
        "tied-saved": {**pair, "modules_to_save": ["lm_head"], "ensure_weight_tying": True},
        "tied-embedding": {"target_modules": [table, query], "ensure_weight_tying": True},
    }


def load_base(kind: Any, folder: Path | str, **options: Any) -> Any:
    return kind.from_pretrained(folder, dtype=torch.float32, **options).eval()


def load_decoder(folder: Path, grown: bool = False) -> Any:
    model = load_base(hf.AutoModelForCausalLM, folder)
    if grown:
        torch.manual_seed(1)
        model.resize_token_embeddings(GROWN_VOCAB, mean_resizing=False)
    return model


def random_adapter(base: Any, options: Options, spread: float = 0.1, seed: int = 0) -> Any:
    """An adapter in which every trainable tensor has moved, so that none can be dropped unnoticed."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 5, **options}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(spread * torch.randn_like(parameter))
    return model.eval()


def token_records(count: int, vocab: int = 320) -> list[Record]:
    """Sequences of unequal length whose first tokens are not supervised. Each holds the last id of the vocabulary."""
    generator = torch.Generator().manual_seed(count)
    records = []
    for index in range(count):
        ids: list[int] = torch.randint(3, vocab, (7 + 11 * index % 36,), generator=generator).tolist()
        ids[4] = vocab - 1
        records.append({"input_ids": ids, "labels": [IGNORED] * 3 + ids[3:]})
    return records


def decoder_loss(model: Any, records: Sequence[Record]) -> torch.Tensor:
    def padded(rows: Iterable[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)

    loss: torch.Tensor = model(
        input_ids=padded((record["input_ids"] for record in records), 0),
        attention_mask=padded(([1] * len(record["input_ids"]) for record in records), 0),
        labels=padded((record["labels"] for record in records), IGNORED),
    ).loss
    return loss


def train(model: Any, batches: Iterable[Any], loss_of: Callable[[Any, Any], torch.Tensor], lr: float) -> list[float]:
    """Takes one step a batch as `train_flags` does. The model stays in eval mode: the base has no dropout here."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=lr, weight_decay=0.01)
    losses = []
    for batch in batches:
        loss = loss_of(model, batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_flags(lr: float, batch_size: int, steps: int) -> list[object]:
    optimizer = ["--lr", lr, "--schedule", "constant", "--warmup", 0, "--weight-decay", 0.01, "--clip", 1]
    return [*optimizer, "--batch-size", batch_size, "--steps", steps, "--no-shuffle", "--precision", "exact"]


def write_lines(path: Path, records: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    return path


class CommandError(Exception):
    """The command failed; the argument is what it printed."""


class Lora:
    """The `lora` command."""

    def __init__(self, binary: Path) -> None:
        self.binary = binary

    def run(self, *arguments: object) -> str:
        done = subprocess.run([self.binary, *map(str, arguments)], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise CommandError(done.stderr.strip())
        return done.stdout

    def json(self, *arguments: object) -> Any:
        return json.loads(self.run(*arguments, "--json"))
