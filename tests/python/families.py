"""Tiny random models of the newer decoders and of each rope type, and how PEFT trains them.

Run as a script, it writes those that `cargo test` uses to tests/fixtures/models, and PEFT's results to
tests/fixtures/families.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from reference import (
    FIXTURES,
    MODELS,
    Options,
    Record,
    decoder_loss,
    load_base,
    random_adapter,
    token_records,
    train,
    train_flags,
    write_lines,
)

LR, BATCH_SIZE, STEPS = 0.005, 2, 6
NUDGES, MOST_SPREAD = 60, 2e-4
TRAINING = train_flags(LR, BATCH_SIZE, STEPS)
# Of 7 to 40 tokens, so that some batches are within a trained length of 24 and some are not.
RECORDS = token_records(BATCH_SIZE * STEPS)
SIZES: Options = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA: Options = {"head_dim": 16, "sliding_window": 5, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
GEMMA_3: Options = {
    **GEMMA,
    "query_pre_attn_scalar": 16,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
}
GEMMA_4: Options = {
    **GEMMA,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
QWEN_3_5: Options = {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", FULL],
    "tie_word_embeddings": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS: Options = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Of the layers in Gemma 4's tower. The keys' stay infinite, as they start.
BOUNDS = {"input_min": -1.25, "input_max": 1.5, "output_min": -0.75, "output_max": 0.875}
TOWER: Options = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def rope(kind: str, **settings: Any) -> Options:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def long_rope(pairs: int, **settings: Any) -> Options:
    short, long = ([1 + step * pair for pair in range(pairs)] for step in [0.1, 1.5])
    return rope("longrope", short_factor=short, long_factor=long, original_max_position_embeddings=24, **settings)


@dataclass
class Family:
    model_type: str
    settings: Options
    # The type of a whole that has this as its text, with the settings of its vision tower.
    whole: tuple[str, Options] | None = None
    adapter: Options = field(default_factory=lambda: {"target_modules": "all-linear"})
    # Whether tensors are saved as transformers holds them, and not as published checkpoints have them.
    as_held: bool = False
    # Of the adapter: the first that passes `require_steady`.
    seed: int = 0

    @property
    def kind(self) -> Any:
        return hf.AutoModelForImageTextToText if self.whole else hf.AutoModelForCausalLM

    def write(self, folder: Path) -> Path:
        """Weights far from transformers' start, so that every one of them shows in the output."""
        torch.manual_seed(0)
        config: Any = hf.AutoConfig.for_model(self.model_type, **json.loads(json.dumps(SIZES | self.settings)))
        if self.whole:
            tied = config.tie_word_embeddings
            config = hf.AutoConfig.for_model(
                self.whole[0], text_config=config, vision_config=dict(self.whole[1]), tie_word_embeddings=tied
            )
        model = self.kind.from_config(config)
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                is_gain = tensor.dim() == 1 and name.endswith(("weight", "scalar")) and bool(tensor.any())
                if tensor.is_floating_point() and tensor.dim():
                    tensor.normal_(mean=float(is_gain), std=0.15)
                elif name.rpartition(".")[2] in BOUNDS and "k_proj.output" not in name:
                    tensor.fill_(BOUNDS[name.rpartition(".")[2]])
        shutil.rmtree(folder, ignore_errors=True)
        model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not self.as_held)
        return folder

    def base(self, folder: Path) -> Any:
        return load_base(self.kind, folder)

    def start(self, folder: Path) -> Any:
        return random_adapter(
            self.base(folder), {**self.adapter, "task_type": "CAUSAL_LM"}, spread=0.05, seed=self.seed
        )


def loss(model: Any, records: list[Record]) -> torch.Tensor:
    # A dynamic rope keeps the frequencies of its longest batch until it sees a short one.
    model(input_ids=torch.tensor([[3]]))
    return decoder_loss(model, records)


def steps(model: Any) -> list[float]:
    with torch.enable_grad():
        return train(model, (RECORDS[at : at + BATCH_SIZE] for at in range(0, len(RECORDS), BATCH_SIZE)), loss, LR)


def require_steady(name: str, family: Family, folder: Path) -> None:
    """Where two experts nearly tie for a token, rounding decides, and not even PEFT can follow its own steps."""
    runs = []
    for nudge in range(NUDGES):
        model = family.start(folder)
        torch.manual_seed(nudge)
        for parameter in model.parameters():
            parameter.mul_(1 + 1e-7 * torch.randn_like(parameter))
        runs.append(steps(model))
    spread = max(max(losses) - min(losses) for losses in zip(*runs, strict=True))
    if spread > MOST_SPREAD:
        raise SystemExit(f"rounding alone moves the losses of {name} by {spread:.1e}; give it the next seed")


# `cargo test` has these too, through fixtures.
FIXED = {
    "gemma3": Family("gemma3_text", {**GEMMA_3, "final_logit_softcapping": 3.0}),
    "gemma4": Family("gemma4_text", GEMMA_4),
    "qwen3_5": Family("qwen3_5_text", QWEN_3_5),
    "phi3": Family("phi3", {**long_rope(3, partial_rotary_factor=0.75), "original_max_position_embeddings": 24}),
    "smollm3": Family(
        "smollm3", {"num_hidden_layers": 4, **rope("yarn", factor=4.0, original_max_position_embeddings=64)}
    ),
    "qwen3_moe": Family("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}, seed=1),
    "mixtral": Family("mixtral", {"num_local_experts": 4, "intermediate_size": 32}),
}
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FAMILIES = FIXED | {
    "gemma3-vision": Family(
        "gemma3_text",
        {**GEMMA_3, "query_pre_attn_scalar": 5},
        ("gemma3", {**TOWER, "image_size": 32, "patch_size": 2}),
        {"target_modules": USUAL},
    ),
    "gemma3-saved": Family(
        "gemma3_text",
        GEMMA_3,
        adapter={"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["model.norm"]},
    ),
    "gemma4-vision": Family(
        "gemma4_text",
        GEMMA_4,
        ("gemma4", {**TOWER, "head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 8}),
    ),
    "gemma4-large": Family(
        "gemma4_text",
        {
            **GEMMA_4,
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma4-unified": Family(
        "gemma4_unified_text",
        {**GEMMA, "global_head_dim": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4-tokens": Family(
        "gemma4_text",
        GEMMA_4,
        adapter={
            "target_modules": USUAL,
            "trainable_token_indices": {"embed_tokens": [319, 5], "embed_tokens_per_layer": [319]},
        },
    ),
    "qwen3_5-vision": Family(
        "qwen3_5_text",
        QWEN_3_5,
        (
            "qwen3_5",
            {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 32,
                "num_position_embeddings": 4,
                "patch_size": 2,
            },
        ),
    ),
    "qwen3_5-uneven": Family(
        "qwen3_5_text",
        {
            **QWEN_3_5,
            "linear_num_value_heads": 2,
            "linear_value_head_dim": 5,
            "linear_conv_kernel_dim": 2,
            "tie_word_embeddings": False,
        },
    ),
    "phi3-window": Family("phi3", {"sliding_window": 6}),
    "smollm3-window": Family("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 4}),
    "qwen3_moe-mixed": Family("qwen3_moe", {**EXPERTS, "mlp_only_layers": [0]}, adapter={"target_modules": USUAL}),
    "qwen3_moe-stacked": Family(
        "qwen3_moe", EXPERTS, adapter={"target_modules": [], "target_parameters": ["experts.down_proj"]}, as_held=True
    ),
    "mixtral-attention": Family(
        "mixtral",
        {"num_local_experts": 4, "sliding_window": 6},
        adapter={"target_modules": USUAL[:4], "use_dora": True},
    ),
    "yarn": Family("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=24)),
    "yarn-tuned": Family(
        "llama",
        rope(
            "yarn",
            factor=8.0,
            original_max_position_embeddings=64,
            beta_fast=4,
            beta_slow=0.5,
            truncate=False,
            mscale=0.7,
            mscale_all_dim=1.2,
        ),
    ),
    "longrope": Family("llama", long_rope(4, factor=4.0)),
    "dynamic": Family("mistral", {**rope("dynamic", factor=3.0), "max_position_embeddings": 24}),
}

if __name__ == "__main__":
    out, results = FIXTURES / "families", []
    torch.set_grad_enabled(False)
    for name, family in FAMILIES.items():
        if any("experts" in setting for setting in family.settings):
            with tempfile.TemporaryDirectory() as folder:
                require_steady(name, family, family.write(Path(folder, name)))
    for name, family in FIXED.items():
        model = family.start(family.write(MODELS / name))
        # Otherwise PEFT records the absolute path of the base.
        model.peft_config["default"].base_model_name_or_path = f"tests/fixtures/models/{name}"
        model.save_pretrained(out / name)
        (out / name / "README.md").unlink()
        results.append({"model": name, "loss": loss(model, RECORDS).item(), "steps": steps(model)})
    write_lines(out / "records.jsonl", RECORDS)
    write_lines(out / "expected.jsonl", results)
