"""Compares combine, resize and extract with PEFT's add_weighted_adapter and torch's SVD. PEFT loads every result.

Usage: python tests/python/check_arithmetic.py PATH_TO_LORA [FILTER]
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from check_interop import Gaps, run_checks
from reference import MODELS, Lora, Options, load_decoder

Updates = dict[str, torch.Tensor]

CONFIGS: dict[str, Options] = {
    "a": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"], "rank_pattern": {"up_proj": 2}},
    "b": {"r": 5, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "c": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
}
WEIGHTS = [0.7, -0.4, 1.5]
MODEL = MODELS / "llama"
TOKENS = torch.arange(5, 25)[None]


def with_adapters(work: Path) -> Any:
    torch.manual_seed(0)
    configs = {name: peft.LoraConfig(init_lora_weights=False, **options) for name, options in CONFIGS.items()}
    model: Any = peft.get_peft_model(load_decoder(MODEL), configs["a"], "a")
    for name in ["b", "c"]:
        model.add_adapter(name, configs[name])
    model.save_pretrained(work)
    return model


def updates(model: Any, adapter: str) -> Updates:
    layers = {name: it for name, it in model.named_modules() if adapter in getattr(it, "lora_A", {})}
    return {name: layer.get_delta_weight(adapter) for name, layer in layers.items()}


def loaded(folder: Path, base: Path = MODEL) -> Any:
    return peft.PeftModel.from_pretrained(load_decoder(base), folder)


def gap(folder: Path, expected: Updates) -> float:
    ours = updates(loaded(folder), "default")
    return max((ours[name] - expected[name]).abs().max().item() for name in ours.keys() | expected.keys())


def check_combine(lora: Lora, method: str, rank: int | None, work: Path) -> Gaps:
    model = with_adapters(work)
    flags = [word for name in CONFIGS for word in ["--adapter", work / name]] + (["--rank", rank] if rank else [])
    flags += ["--method", method, "--weights", ",".join(map(str, WEIGHTS))]
    lora.run("combine", *flags, *(["--density", 0.3] if method == "ties" else []), "--out", work / "ours")
    if method == "exact" and rank is None:
        expected: Updates = {}
        for adapter, weight in zip(CONFIGS, WEIGHTS, strict=True):
            for name, update in updates(model, adapter).items():
                expected[name] = expected.get(name, 0) + weight * update
    else:
        kind = {"exact": "svd", "ties": "ties_svd"}[method]
        model.peft_config["b"].use_rslora = False  # Or PEFT would give it to the result too.
        model.add_weighted_adapter(list(CONFIGS), WEIGHTS, "theirs", kind, svd_rank=rank, density=0.3)
        # PEFT also gives the result empty layers, where a target of one adapter is in a block of another.
        expected = {name: update for name, update in updates(model, "theirs").items() if update.any()}
    yield "updates", gap(work / "ours", expected)


def check_resize(lora: Lora, work: Path) -> Gaps:
    parts = {name: torch.linalg.svd(update) for name, update in updates(with_adapters(work), "b").items()}
    kept = lora.json("resize", "--adapter", work / "b", "--rank", 2, "--out", work / "ours")["kept"]
    yield "updates", gap(work / "ours", {name: u[:, :2] * s[:2] @ v[:2] for name, (u, s, v) in parts.items()})
    squares = torch.stack([values[:5].square() for _, values, _ in parts.values()])
    yield "kept", abs(kept - (squares[:, :2].sum() / squares.sum()).item())


def check_extract(lora: Lora, work: Path) -> Gaps:
    model = with_adapters(work)
    expected = updates(model, "a")
    model.merge_and_unload().save_pretrained(work / "tuned")
    lora.run("extract", "--model", MODEL, "--from", work / "tuned", "--rank", 3, "--out", work / "ours")
    yield "updates", gap(work / "ours", expected)


def check_extract_all(lora: Lora, name: str, work: Path) -> Gaps:
    """Every tensor differs: norms, biases and the embedding too."""
    torch.manual_seed(0)
    tuned = load_decoder(MODELS / name)
    for parameter in tuned.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    tuned.save_pretrained(work / "tuned")
    lora.run("extract", "--model", MODELS / name, "--from", work / "tuned", "--rank", 32, "--out", work / "ours")
    yield "logits", (loaded(work / "ours", MODELS / name)(TOKENS).logits - tuned(TOKENS).logits).abs().max().item()


def checks(lora: Lora) -> dict[str, Callable[[Path], Gaps]]:
    cases = [("exact", None), ("exact", 4), ("ties", None), ("ties", 12)]
    return (
        {f"combine-{method}-{rank}": partial(check_combine, lora, method, rank) for method, rank in cases}
        | {"resize": partial(check_resize, lora), "extract": partial(check_extract, lora)}
        | {f"extract-{name}": partial(check_extract_all, lora, name) for name in ["llama", "qwen2", "gpt2"]}
    )


if __name__ == "__main__":
    sys.exit(run_checks(__doc__, checks))
