"""Compares `with_merged_adapters` on candle-transformers' diffusion models with diffusers' `load_lora_weights`.

Usage: python tests/upstream/check_diffusion.py

The pipelines are random and have few blocks. Flux and Stable Diffusion's CLIP have their real widths, since diffusers
reads kohya's Flux files at no other and candle builds that CLIP at no other. It also runs the example program.
"""

import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from scratch import ROOT, run_program

Tensors = dict[str, torch.Tensor]
Shapes = dict[str, torch.Size]
Models = dict[str, Callable[[], torch.Tensor]]
peer: Any = diffusers
text_peer: Any = transformers

TOLERANCE = 1e-4
STRENGTH = 0.7
IDS = torch.arange(77).unsqueeze(0) * 7 % 48
RESNET = {"conv1": "in_layers.2", "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1"}
RESNET["conv_shortcut"] = "skip_connection"
# Each of Flux's original modules, with those of diffusers that it joins.
FLUX = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    **{
        f"{own}_in.{layer}_layer": [f"time_text_embed.{theirs}_embedder.linear_{number}"]
        for own, theirs in [("time", "timestep"), ("vector", "text"), ("guidance", "guidance")]
        for layer, number in [("in", 1), ("out", 2)]
    },
    **{
        f"double_blocks.0.{own}": [f"transformer_blocks.0.{piece}" for piece in pieces.split()]
        for own, pieces in {
            "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
            "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
            "img_attn.proj": "attn.to_out.0",
            "txt_attn.proj": "attn.to_add_out",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
            "img_mod.lin": "norm1.linear",
            "txt_mod.lin": "norm1_context.linear",
        }.items()
    },
    **{
        f"single_blocks.0.{own}": [f"single_transformer_blocks.0.{piece}" for piece in pieces.split()]
        for own, pieces in {
            "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
            "linear2": "proj_out",
            "modulation.lin": "norm.linear",
        }.items()
    },
}


def layers(model: torch.nn.Module, pattern: str, prefix: str = "") -> Shapes:
    found = ((name, it) for name, it in model.named_modules() if isinstance(it, torch.nn.Linear | torch.nn.Conv2d))
    return {prefix + name: layer.weight.shape for name, layer in found if re.search(pattern, name)}


def factors(shape: torch.Size, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    down = torch.randn(rank, *shape[1:]) / shape[1:].numel() ** 0.5
    return down, 0.1 * torch.randn(shape[0], rank, *[1] * (len(shape) - 2))


def kohya_file(path: Path, parts: dict[str, Shapes]) -> Path:
    tensors: Tensors = {}
    for part, shapes in parts.items():
        for name, shape in shapes.items():
            key, rank = f"lora_{part}_{name.replace('.', '_')}", 4 if len(shape) == 2 else 2
            tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"] = factors(shape, rank)
            tensors[f"{key}.alpha"] = torch.tensor(3.0 if len(shape) == 2 else 1.0)
    save_file(tensors, path)
    return path


def diffusers_file(folder: Path, pipeline: Any, parts: dict[str, Shapes], alpha: int | None) -> Path:
    """Written by diffusers itself, with PEFT's config in the metadata if there is an `alpha`."""
    arguments: dict[str, Any] = {}
    for part, shapes in parts.items():
        pairs = {name: factors(shape, 4) for name, shape in shapes.items()}
        keys = {f"{name}.lora_{'AB'[side]}.weight": pair[side] for name, pair in pairs.items() for side in (0, 1)}
        arguments[f"{part}_lora_layers"] = keys
        if alpha:
            arguments[f"{part}_lora_adapter_metadata"] = {"r": 4, "lora_alpha": alpha, "target_modules": list(shapes)}
    pipeline.save_lora_weights(folder, **arguments)
    return folder / "pytorch_lora_weights.safetensors"


def save_model(model: torch.nn.Module, path: Path, prefix: str = "") -> None:
    """transformers 5 has dropped the `prefix` that the hub's checkpoints have."""
    save_file({prefix + key.removeprefix(prefix): it.contiguous() for key, it in model.state_dict().items()}, path)


def compare(work: Path, pipeline: Any, models: Models, files: dict[str, Path]) -> None:
    bases = {name: run() for name, run in models.items()}
    for kind, file in files.items():
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name="it")
        pipeline.set_adapters("it", STRENGTH)
        for name, run in models.items():
            run_program("diffusion", name, work, file, str(STRENGTH))
            ours = load_file(work / "output.safetensors")["output"]
            theirs = run()
            gap, effect = (float((theirs - other).abs().max()) for other in (ours, bases[name]))
            print(f"{name} with {kind}: within {gap:.1e}, of an effect of {effect:.2f}", flush=True)
            if gap > TOLERANCE or effect < 100 * TOLERANCE:
                sys.exit("diffusers' output differs")
        pipeline.unload_lora_weights()


def unet(**settings: Any) -> Any:
    return peer.UNet2DConditionModel(
        sample_size=8, block_out_channels=(32, 64), attention_head_dim=2, **settings
    ).eval()


def check_stable_diffusion(work: Path) -> None:
    kinds = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
    kinds["up_block_types"] = ["UpBlock2D", "CrossAttnUpBlock2D"]
    denoiser = unet(layers_per_block=1, cross_attention_dim=768, **kinds)
    clip = text_peer.CLIPTextModel(
        text_peer.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    ).eval()
    sides = {
        f"{side.lower()}_block_types": [f"{side}{it}Block2D"] * 2
        for side, it in [("Down", "Encoder"), ("Up", "Decoder")]
    }
    vae = peer.AutoencoderKL(block_out_channels=(32, 32), **sides)
    scheduler = peer.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = peer.StableDiffusionPipeline(vae, clip, None, denoiser, scheduler, None, None, None, False)
    inputs = {"latents": torch.randn(1, 4, 8, 8), "text": torch.randn(1, 3, 768), "ids": IDS}
    save_file(inputs, work / "inputs.safetensors")
    save_model(denoiser, work / "unet.safetensors")
    save_model(clip, work / "clip.safetensors", "text_model.")
    denoiser.save_pretrained(work / "model" / "unet")
    vae.save_pretrained(work / "model" / "vae")

    of_unet, of_clip = layers(denoiser, "_block"), layers(clip, "layers")
    with_prefix = {"text_model." + name.removeprefix("text_model."): shape for name, shape in of_clip.items()}
    files = {
        "kohya's file": kohya_file(work / "kohya.safetensors", {"unet": of_unet, "te": with_prefix}),
        "diffusers' file": diffusers_file(work / "a", pipeline, {"unet": of_unet, "text_encoder": of_clip}, None),
        "its config": diffusers_file(work / "b", pipeline, {"unet": of_unet, "text_encoder": of_clip}, 6),
    }
    models: Models = {
        "unet": lambda: denoiser(inputs["latents"], 3, inputs["text"]).sample,
        "clip": lambda: clip(IDS)[0],
    }
    compare(work, pipeline, models, files)

    tokenizer = ROOT / "tests" / "fixtures" / "models" / "gpt2" / "tokenizer.json"
    for source, name in [
        (work / "clip.safetensors", "text_encoder/model.safetensors"),
        (tokenizer, "tokenizer/tokenizer.json"),
    ]:
        (work / "model" / name).parent.mkdir()
        shutil.copy(source, work / "model" / name)
    run_program("stable_diffusion", work / "model", files["kohya's file"], "0.8", "a cat", work / "cat.png", "3")
    image = Image.open(work / "cat.png")
    assert image.size == (16, 16) and len(image.getcolors(256) or []) > 100


def in_original_unet(name: str) -> str:
    """For two layers a level."""
    side, level, kind, index, rest = re.split(r"\.", name.replace("mid_block", "mid_block.0"), maxsplit=4)
    inner = f"0.{RESNET[rest]}" if kind == "resnets" else f"1.{rest}"
    if side == "mid_block":
        return f"middle_block.{2 * int(index)}{inner[1:]}" if kind == "resnets" else f"middle_block.{inner}"
    if side == "down_blocks":
        is_last = kind == "downsamplers"
        return f"input_blocks.{3 * int(level) + (3 if is_last else 1 + int(index))}.{'0.op' if is_last else inner}"
    is_last = kind == "upsamplers"
    return f"output_blocks.{3 * int(level) + (2 if is_last else int(index))}.{'2.conv' if is_last else inner}"


def check_sdxl(work: Path) -> None:
    kinds = {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"]}
    kinds["up_block_types"] = ["CrossAttnUpBlock2D", "UpBlock2D"]
    # candle's UNet has no embedding of the image's size, so this one has none either.
    denoiser = unet(cross_attention_dim=32, use_linear_projection=True, transformer_layers_per_block=(1, 2), **kinds)
    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = text_peer.CLIPTextConfig(vocab_size=48, num_attention_heads=2, bos_token_id=1, eos_token_id=47, **sizes)
    first, second = text_peer.CLIPTextModel(config).eval(), text_peer.CLIPTextModelWithProjection(config).eval()
    pipeline = peer.StableDiffusionXLPipeline(None, first, second, None, None, denoiser, peer.DDIMScheduler())
    inputs = {"latents": torch.randn(1, 4, 8, 8), "text": torch.randn(1, 3, 32), "ids": IDS}
    save_file(inputs, work / "inputs.safetensors")
    save_model(denoiser, work / "unet_xl.safetensors")
    save_model(first, work / "clip_1.safetensors", "text_model.")
    save_model(second, work / "clip_2.safetensors")

    of_unet, of_clip = layers(denoiser, "_block"), layers(second, "layers")
    original = {in_original_unet(name): shape for name, shape in of_unet.items()}
    parts = {"unet": of_unet, "text_encoder": layers(first, "layers"), "text_encoder_2": of_clip}
    files = {
        "kohya's file": kohya_file(work / "kohya.safetensors", {"unet": original, "te1": of_clip, "te2": of_clip}),
        "diffusers' file": diffusers_file(work / "a", pipeline, parts, 6),
    }
    models: Models = {
        "unet_xl": lambda: denoiser(inputs["latents"], 3, inputs["text"]).sample,
        "clip_1": lambda: first(IDS).last_hidden_state,
        "clip_2": lambda: second(IDS).last_hidden_state,
    }
    compare(work, pipeline, models, files)


def in_original_flux(state: Tensors) -> Tensors:
    tensors = {
        f"{own}.{end}": torch.cat([state[f"{piece}.{end}"] for piece in pieces])
        for own, pieces in FLUX.items()
        for end in ["weight", "bias"]
    }
    for key in [key for key in tensors if "adaLN" in key]:
        tensors[key] = torch.cat(tensors[key].chunk(2)[::-1])
    for own, theirs in [
        ("double_blocks.0.img_attn", "transformer_blocks.0.attn.norm_"),
        ("double_blocks.0.txt_attn", "transformer_blocks.0.attn.norm_added_"),
        ("single_blocks.0", "single_transformer_blocks.0.attn.norm_"),
    ]:
        tensors |= {f"{own}.norm.{it}_norm.scale": state[f"{theirs}{it[0]}.weight"] for it in ["query", "key"]}
    return tensors


def check_flux(work: Path) -> None:
    model = peer.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True).eval()
    pipeline = peer.FluxPipeline(peer.FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, model)
    inputs = {"image": torch.randn(1, 4, 64), "text": torch.randn(1, 3, 4096), "pooled": torch.randn(1, 768)}
    inputs |= {"image_ids": torch.arange(12.0).reshape(1, 4, 3), "text_ids": torch.zeros(1, 3, 3)}
    inputs |= {"time": torch.tensor([0.01]), "guidance": torch.tensor([0.004])}
    original = in_original_flux(model.state_dict())
    save_file(inputs, work / "inputs.safetensors")
    save_file(original, work / "flux.safetensors")
    # diffusers drops what kohya's file has outside the blocks.
    shapes = {name: original[f"{name}.weight"].shape for name in FLUX if "blocks" in name}
    files = {
        "kohya's file": kohya_file(work / "kohya.safetensors", {"unet": shapes}),
        "diffusers' file": diffusers_file(work / "a", pipeline, {"transformer": layers(model, "")}, None),
    }
    given = [inputs[key] for key in ["image", "text", "pooled", "time"]]
    positions = inputs["image_ids"][0], inputs["text_ids"][0]
    compare(work, pipeline, {"flux": lambda: model(*given, *positions, inputs["guidance"]).sample}, files)


def main() -> None:
    warnings.simplefilter("ignore")
    # candle's UNet approximates GELU.
    import_module("diffusers.models.activations").GEGLU.gelu = lambda _, gate: torch.nn.functional.gelu(
        gate, approximate="tanh"
    )
    for check in [check_stable_diffusion, check_sdxl, check_flux]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            check(Path(folder))


if __name__ == "__main__":
    main()
