"""Writes tests/fixtures/peft: adapters that PEFT saved for the tiny models, and the numbers that it gets with them.

Usage: python tests/python/make_adapters.py
"""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from reference import (
    DECODERS,
    FIXTURES,
    GROWN_VOCAB,
    MODELS,
    Options,
    decoder_loss,
    decoder_options,
    load_base,
    load_decoder,
    random_adapter,
    token_records,
    train,
    write_lines,
)
from safetensors.torch import load_file, save_file

OUT = FIXTURES / "peft"
# One option at a time would take megabytes, and check_interop.py does that. Here each adapter has several.
MIXES = {
    "patterns": ["exclude", "rank-pattern", "alpha-pattern", "rslora", "lora-bias"],
    "dora": ["dora", "bias-all", "saved-norm", "all-linear"],
    "layers": ["layers", "bias-lora-only"],
    "regex": ["regex", "gaussian"],
    "embedding": ["embedding"],
    "head": ["head"],
}
# These hold whole embedding tables, so one tied model and one untied model have them.
LARGE = {"llama": ["grown", "saved-head", "dora-embedding"], "mistral": ["saved-embedding"]}
VIT_IN_VERSION_4 = {
    "vit.layers.": "vit.encoder.layer.",
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
TEXTS = [[0, 17, 250, 33, 2], [0, 2], [0, 9, 1, 319, 40, 41, 42, 7, 2]]


def save(model: Any, name: str, dtype: torch.dtype = torch.float32, embeddings: bool = False) -> Path:
    folder = OUT / name
    # Otherwise PEFT records the absolute path of the base.
    config = model.peft_config["default"]
    config.base_model_name_or_path = f"tests/fixtures/models/{Path(config.base_model_name_or_path).name}"
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    save_file({key: tensor.to(dtype) for key, tensor in load_file(weights).items()}, weights, {"format": "pt"})
    return folder


def decoder_cases() -> list[Options]:
    cases: list[Options] = []
    for decoder in DECODERS:
        options = decoder_options(decoder)
        base_loss = decoder_loss(load_decoder(MODELS / decoder), token_records(3)).item()
        cases.append({"model": decoder, "adapter": None, "data": "tokens.jsonl", "loss": base_loss})
        for name, parts in (MIXES | {name: [name] for name in LARGE.get(decoder, [])}).items():
            mixed = {key: value for part in parts for key, value in options[part].items()}
            grown = name == "grown"
            model = random_adapter(load_decoder(MODELS / decoder, grown), {**mixed, "task_type": "CAUSAL_LM"})
            dtype = torch.float16 if name == "patterns" else torch.bfloat16
            folder = save(model, f"{decoder}-{name}", dtype, embeddings=grown)
            model = peft.PeftModel.from_pretrained(load_decoder(MODELS / decoder, grown), folder)
            loss = decoder_loss(model, token_records(3, GROWN_VOCAB if grown else 320)).item()
            data = "grown.jsonl" if grown else "tokens.jsonl"
            cases.append({"model": decoder, "adapter": folder.name, "data": data, "loss": loss})
    return cases


def classifier_cases() -> list[Options]:
    cases: list[Options] = []
    options: Options = {"target_modules": "all-linear", "task_type": "SEQ_CLS"}
    for name in ["bert", "roberta"]:
        model = random_adapter(load_base(hf.AutoModelForSequenceClassification, MODELS / name, num_labels=3), options)
        logits = [model(input_ids=torch.tensor([ids])).logits[0].tolist() for ids in TEXTS]
        cases.append({"model": name, "adapter": save(model, name).name, "ids": TEXTS, "logits": logits})

    targets = ["projection", "q_proj", "v_proj", "o_proj", "fc1", "fc2"]
    options = {"target_modules": targets, "modules_to_save": ["classifier"]}
    model = random_adapter(load_base(hf.AutoModelForImageClassification, MODELS / "vit"), options)
    logits = model(pixel_values=torch.arange(2 * 3 * 16 * 16.0).sin().reshape(2, 3, 16, 16)).logits.tolist()
    in_version_4(save(model, "vit-4"))
    save(model, "vit-5")
    return cases + [{"model": "vit", "adapter": name, "logits": logits} for name in ["vit-4", "vit-5"]]


def in_version_4(folder: Path) -> None:
    """Respells a ViT adapter as PEFT writes it under transformers 4."""
    tensors = load_file(folder / "adapter_model.safetensors")
    for new, old in VIT_IN_VERSION_4.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = json.loads((folder / "adapter_config.json").read_text())
    config["target_modules"] = ["projection", "query", "value", "dense"]
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def training_cases() -> list[Options]:
    records = token_records(12)
    write_lines(OUT / "train.jsonl", records)
    cases = []
    for decoder, dora in [("llama", False), ("qwen3", True), ("gpt2", False)]:
        options = {"target_modules": "all-linear", "use_dora": dora, "task_type": "CAUSAL_LM"}
        model = random_adapter(load_decoder(MODELS / decoder), options)
        save(model, f"{decoder}-start")
        losses = train(model, [records[start : start + 2] for start in range(0, 12, 2)], decoder_loss, lr=0.01)
        save(model, f"{decoder}-end")
        cases.append({"model": decoder, "losses": losses})
    return cases


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    write_lines(OUT / "tokens.jsonl", token_records(3))
    write_lines(OUT / "grown.jsonl", token_records(3, GROWN_VOCAB))
    write_lines(OUT / "decoders.jsonl", decoder_cases())
    write_lines(OUT / "classifiers.jsonl", classifier_cases())
    write_lines(OUT / "training.jsonl", training_cases())
